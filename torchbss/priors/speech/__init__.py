"""The learned speech prior. README.md beside this file is the card of its weights."""

from contextlib import nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import pad
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from ..._util.checks import check_flag
from ..._util.eager import without_autocast
from ...linalg import inverse
from ...ops import cleared
from .bands import bands_for
from .causal import CausalNetwork
from .network import SpeechNetwork
from .verdict import Verdict

WEIGHTS, CAUSAL_WEIGHTS = (Path(__file__).with_name(f"{n}.npz") for n in ("weights", "causal"))
FRAME_SECONDS = 0.064  # that the networks were trained on, with a hop of a quarter
FLOOR, BLEND = 0.01, 0.6  # of the variance in a blind separator, as in `Smoothed`


class Speech(nn.Module):
    """A Gaussian whose variance, in each bin and frame, is the speech that a network hears there.

    The shipped weights are frozen: they are not parameters, and no `state_dict` holds them.
    Gradients flow through them to the input.

    Args:
        learn: Whether to train the network. Its weights are then parameters.
        pretrained: Whether learning starts from the shipped weights, or from random ones.
        causal: Whether it is the network for streams, which `OnlineSpeechExtractor` takes. If that
            is not `pretrained`, it starts from the shipped weights of the batch network.
    """

    ragged = needs_rate = True

    def __init__(self, learn: bool = False, pretrained: bool = True, causal: bool = False) -> None:
        super().__init__()
        self.learn, self.pretrained = (
            check_flag(learn, "learn"),
            check_flag(pretrained, "pretrained"),
        )
        if not (learn or pretrained):
            raise ValueError("pretrained=False leaves random weights, so it needs learn=True")
        self.causal = check_flag(causal, "causal")
        self.network = (CausalNetwork if causal else SpeechNetwork)() if learn else None
        if self.network is not None and pretrained:
            self.network.load_state_dict(_stored(causal))
        elif isinstance(self.network, CausalNetwork):
            self.network.start_from(_shipped(False, torch.float32, torch.device("cpu")))

    def forward(
        self, power: Tensor, *, lengths: Tensor | None = None, sample_rate: float | None = None
    ) -> Tensor:
        batch, _, sources, frames = power.shape
        lengths = torch.full((batch,), frames, device=power.device) if lengths is None else lengths
        lengths = lengths[:, None].expand(-1, sources).flatten()
        P = cleared(power.permute(0, 2, 1, 3).flatten(0, 1), lengths).mT
        talker = P * self.gain(P, lengths, sample_rate).square()
        count = lengths.clamp_min(1).view(-1, 1, 1)
        near = talker * inverse(talker.sum(1, keepdim=True) / count) + FLOOR
        whole = talker.mean(2, keepdim=True)
        whole = whole * inverse(whole.sum(1, keepdim=True) / count) + FLOOR
        weight = (-BLEND * near.log() - (1 - BLEND) * whole.log()).exp()
        return weight.unflatten(0, (batch, sources)).permute(0, 3, 1, 2)

    def clarity(self, power: Tensor, lengths: Tensor, sample_rate: float | None) -> Tensor:
        """`Verdict.clarity` of one signal."""
        return self.alone(power, lengths, sample_rate).clarity(power)

    def gain(self, power: Tensor, lengths: Tensor, sample_rate: float | None) -> Tensor:
        """The talker's share of one signal's amplitude, from its powers (batch, frame, freq)."""
        return self.alone(power, lengths, sample_rate).gain()

    def alone(self, power: Tensor, lengths: Tensor, sample_rate: float | None) -> Verdict:
        """The verdict on one signal, as if it were the only microphone."""
        return self.judge(power[:, :, None], lengths, torch.ones_like(lengths), sample_rate)

    def network_for(self, like: Tensor) -> Any:
        """The causal network, for powers of this precision and device."""
        if (network := self.network) is None:
            return _shipped(True, like.dtype, like.device)
        if (own := network.gain.weight.dtype) != like.dtype:
            raise ValueError(f"the prior's weights are {own}, but the input is {like.dtype}")
        return network

    def judge(
        self, powers: Tensor, lengths: Tensor, mics: Tensor, sample_rate: float | None
    ) -> Verdict:
        """From the first few signals that `SpeechNetwork` takes, (batch, frame, signal, freq)."""
        like, bands = powers, bands_for(powers.shape[3], sample_rate, powers)
        with without_autocast(like):
            power, missing = bands.pool(powers), 3 - powers.shape[2]
            power = (pad(power, (0, 0, 0, missing)) if missing else power).transpose(1, 2)
            if self.causal:
                return Verdict(self.network_for(like).whole(power, mics), bands)
            network = self.network or _shipped(False, like.dtype, like.device)
            if network.gain.weight.dtype != like.dtype:
                weights = {name: p.to(like.dtype) for name, p in network.named_parameters()}
                return Verdict(functional_call(network, weights, (power, lengths, mics)), bands)
            return Verdict(network(power, lengths, mics), bands)


class _Uninitialised(TorchFunctionMode):
    """Skips the layers' random start. Even on `meta` it would take half a second of imports."""

    def __torch_function__(
        self, function: Any, _: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        if getattr(function, "__module__", None) == nn.init.__name__:
            return args[0] if args else kwargs["tensor"]
        return function(*args, **kwargs or {})


@cache
@torch.inference_mode(False)
def _shipped(causal: bool, dtype: torch.dtype, device: torch.device) -> Any:
    """Frozen weights belong to no module, so they stay out of its parameters and its state."""
    with _disable_current_modes() if torch.compiler.is_compiling() else nullcontext():
        with torch.device("meta"), _Uninitialised():
            network = (CausalNetwork if causal else SpeechNetwork)().requires_grad_(False)
        weights = {name: weight.to(device, dtype) for name, weight in _stored(causal).items()}
        network.load_state_dict(weights, assign=True)
        if isinstance(network, CausalNetwork) and (dtype, device.type) == (torch.float32, "cpu"):
            network.freeze()
        return network


def _stored(causal: bool) -> dict[str, Tensor]:
    with np.load(CAUSAL_WEIGHTS if causal else WEIGHTS, allow_pickle=False) as arrays:
        return {name: torch.from_numpy(array) for name, array in arrays.items()}


def check_speech(prior: Speech | None) -> Speech:
    if not isinstance(prior, Speech | None):
        raise TypeError(f"prior must be a priors.Speech, got {prior!r}; FIVE takes any other")
    return Speech() if prior is None else prior
