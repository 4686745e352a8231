"""Separators that solve for their filters in one step, from masks."""

from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor

from .._util.checks import check_range
from ..cues import Mask
from ..functional import gev, mvdr
from ..linalg import unfold
from ..ops import fused
from ..stages import Mixture
from ..stages.base import Choice
from .base import Separator


class MaskBeamformer(Separator):
    """One output for each talker of a `cues.Mask`, (batch, freq, talker, frame).

    The target's covariance is weighted by the talker's mask m, and the noise's by 1 − m unless the
    cue has a mask for the noise. The filters come scaled to the reference microphone.

    Args:
        loading: This share of its trace is added to the diagonal of the noise's covariance.

    `Separator` describes the other arguments.
    """

    frame_seconds, wants_scaling = 0.064, False
    beamformer: ClassVar[Callable[..., Tensor]]

    def __init__(
        self, *, loading: float = 1e-7, reference: int | None = None, screen: Choice = True
    ) -> None:
        super().__init__(reference=reference, screen=screen)
        self.loading = check_range(loading, "loading", "(0, 1]")

    def sources(self, mics: int) -> int:
        return 1

    def filters(self, mixture: Mixture, *settings: Tensor) -> Tensor:
        _, speech, noise = mixture.aim
        if speech is None or not isinstance(mixture.whole_cue[0], Mask):
            raise ValueError(f"{type(self).__name__} needs a cues.Mask, or --mask, as its cue")
        if mixture.frames.channels == 1:
            return mixture.selector
        # Summed on white data, single precision is enough however alike the microphones are.
        both = _coloured(mixture.frames.scatter(_masks(speech, noise)), mixture.colour)
        W = type(self).beamformer(*both.chunk(2, 2), mixture.reference, loading=self.loading)
        return W[:, :, :, 0]


@fused(speech="freq talker frame", noise="freq talker frame")
def _masks(speech: Tensor, noise: Tensor | None) -> Tensor:
    return torch.cat([speech, 1 - speech if noise is None else noise], 2)


@fused(packed="freq source mic mic", L="freq mic mic")
def _coloured(packed: Tensor, L: Tensor) -> Tensor:
    """Covariances of the white data as those of the microphones."""
    return L[:, :, None] @ unfold(packed).to(L.dtype) @ L.mH[:, :, None]


class MVDR(MaskBeamformer):
    """`functional.mvdr` by mask, as torchaudio's `SoudenMVDR`."""

    beamformer = mvdr


class GEV(MaskBeamformer):
    """`functional.gev` by mask."""

    beamformer = gev
