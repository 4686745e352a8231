"""The module around an algorithm: arguments in, `Fit` out."""

from dataclasses import replace
from functools import partial
from inspect import signature
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from ..checks import (
    Lengths,
    check_broadcast,
    check_choice,
    check_count,
    check_flag,
    check_lengths,
    check_range,
    check_reference,
    check_spectra,
    plain_settings,
)
from ..cues import Activity, Cue, Mask, presence_of, steering_of
from ..eager import eager, maybe
from ..learned import Learned, Setting, current, hold_positive
from ..ops import tracked, valid
from ..priors import Gauss, check_prior
from ..rules import Rate
from .fit import Fit, History, Status
from .groups import in_groups
from .loop import Iteration, iterate
from .mixture import Aim, AimKind, Mixture, analyse
from .postfilter import postfilter
from .scaling import minimal_distortion, or_reference
from .whitening import whiten


class Separator(nn.Module):
    """Base of the batch separators. A subclass supplies `iteration`.

    Args:
        n_iter: The number of iterations, or with `tol` their limit.
        tol: Stop an item when its gradient's norm is below this in every bin.
        prior: A module from power to weight; see `torchbss.priors`. `Gauss()` by default.
        step_size: A number, or a tensor or parameter with one value or one per iteration. None for
            an algorithm that has no such thing.
        learn_steps: Whether each iteration gets a step size of its own to learn, starting there.
        reference: The microphone whose image of each source is returned. By default the first
            that is neither dead nor broken.
        start_filter: How the starting mixing vector becomes a filter: "delay_and_sum" or "mpdr".
        balance: How far the spectrum is flattened for the prior: 0 not at all, 1 fully.
        screen: Whether to look for channels that crackle, click or drop out, and leave them out.
    """

    # What `FrontEnd` does unless told otherwise.
    frame_seconds: ClassVar[float] = 0.032
    wants_postfilter: ClassVar[bool] = False

    step_size: Setting

    def __init__(
        self,
        n_iter: int,
        tol: float | None = None,
        prior: nn.Module | None = None,
        step_size: Rate | None = None,
        reference: int | None = None,
        start_filter: str = "delay_and_sum",
        balance: float = 0.5,
        screen: bool = True,
        learn_steps: bool = False,
    ) -> None:
        super().__init__()
        self.n_iter = check_count(n_iter, "n_iter")
        self.tol = None if tol is None else check_range(tol, "tol", "[0, inf)")
        self.prior = Gauss() if prior is None else check_prior(prior)
        if step_size is not None:
            hold_positive(self, "step_size", step_size)
        self.reference = None if reference is None else check_count(reference, "reference")
        self.start_filter = check_choice(start_filter, "start_filter", ("delay_and_sum", "mpdr"))
        self.balance = check_range(balance, "balance", "[0, 1]")
        self.screen = check_flag(screen, "screen")
        self._rates()
        if check_flag(learn_steps, "learn_steps"):
            start = torch.tensor([float(rate) for rate in self._rates()])
            del self.step_size
            self.step_size = Learned(start)

    def iteration(self, mixture: Mixture, *settings: Tensor) -> Iteration:
        """Set the algorithm up for some items of the batch, given their share of `settings`."""
        raise NotImplementedError

    def sources(self, mics: int) -> int:
        """The number of outputs."""
        return mics

    def settings(self, X: Tensor, sample_rate: float | None) -> tuple[Tensor, ...]:
        """Further inputs of `iteration`, batch axis first. Keywords of `estimate` arrive here."""
        return ()

    def forward(
        self, X: Tensor, lengths: Lengths = None, cue: Cue | None = None, **keywords: Any
    ) -> Tensor:
        """The output of `estimate`: spectra (batch, freq, source, frame)."""
        return self.estimate(X, lengths, cue, **keywords).output

    @eager
    def estimate(
        self,
        X: Tensor,
        lengths: Lengths = None,
        cue: Cue | None = None,
        start: Tensor | None = None,
        history: bool = False,
        *,
        sample_rate: float | None = None,
        postfilter: bool = False,
        **keywords: Any,
    ) -> Fit:
        """Fit filters to each item and apply them.

        Args:
            X: Complex spectra, (batch, freq, mic, frame).
            lengths: Valid frames per item. The rest is ignored, and zero in the output.
            cue: Whom to put first; see `torchbss.cues`. A direction takes the place of `start`.
            start: A guess at the target's mixing vector, which broadcasts to (batch, freq, mic).
                The default, ones, is a talker equally far from all microphones.
            history: Whether to return the filters and residual of every iteration.
            sample_rate: In Hz, for a `cue` or a frequency band. X must then be one-sided.
            postfilter: Whether to follow the filters by a gain per bin and frame.
        """
        if unknown := keywords and keywords.keys() - signature(self.settings).parameters.keys():
            raise TypeError(f"{type(self).__name__} takes no argument {', '.join(sorted(unknown))}")
        X = check_spectra(X)
        check_reference(self.reference or 0, X.shape[2])
        aim = _aim(X, cue, start, sample_rate)
        inputs = X, check_lengths(lengths, X, "frame"), aim.steering, aim.presence
        fit = partial(self._fit, history, postfilter, aim.kind)
        return in_groups(fit, X.itemsize, *inputs, *self.settings(X, sample_rate, **keywords))

    def extra_repr(self) -> str:
        return plain_settings(self)

    def _rates(self) -> list[Rate]:
        size = current(getattr(self, "step_size", 1.0))
        if not isinstance(size, Tensor):
            return [size] * self.n_iter
        rates = check_broadcast(size, "step_size", n_iter=self.n_iter)
        return [*rates] if tracked(rates) or is_compiling() else rates.tolist()

    def _fit(
        self,
        keep: bool,
        with_gains: bool,
        kind: AimKind,
        X: Tensor,
        lengths: Tensor,
        steering: Tensor,
        presence: Tensor | None,
        *settings: Tensor,
    ) -> Fit:
        # Two channels that have nothing in common may be two talkers, one to a channel.
        voters = (2 if self.sources(X.shape[2]) == 1 else 3) if self.screen else None
        presence = None if presence is None else presence[..., : X.shape[3]]
        aim, mpdr = Aim(steering, presence, kind), self.start_filter == "mpdr"
        found = whiten(X, lengths, voters)
        mixture = analyse(found, aim, self.prior, self.reference, mpdr, self.balance)
        iteration = self.iteration(mixture, *settings)
        training = tracked(
            iteration.start, mixture.frames.data, *self.parameters(), *self.buffers()
        )
        outcome = iterate(iteration, self._rates(), self.tol, keep, mixture.weighting, training)

        mixture, rows = replace(mixture, frames=outcome.frames), iteration.rows(outcome.path[-1])
        finite = rows.detach().abs().sum((1, 2, 3)).isfinite()
        status = mixture.status | Status.DIVERGED.where(~finite)
        if self.tol is not None:
            status = status | Status.NOT_CONVERGED.where(~outcome.stopped)
        failed = (Status.TOO_SHORT | Status.DIVERGED).is_set(status)
        on_frames, demix, mixing = minimal_distortion(or_reference(rows, failed, mixture), mixture)
        filtered = mixture.frames.project(on_frames, last_use=not with_gains)
        output = filtered.spectra()
        if with_gains and X.shape[2] > 1:
            untouched = (failed | Status.ONE_CHANNEL.is_set(status))[:, None, None, None]
            cleaned = postfilter(on_frames, filtered, output, mixture)
            output = torch.where(untouched, output, cleaned) if maybe(untouched) else cleaned

        history = None
        if keep:
            steps = (or_reference(iteration.rows(W), failed, mixture) for W in outcome.path)
            path = torch.stack([minimal_distortion(step, mixture)[1] for step in steps], 1)
            history = History(path, _stack(outcome.residuals, path))
        broken = Status.NONFINITE.is_set(status)[:, None, None, None]
        if maybe(broken):
            spoken = valid(lengths, X.shape[3])[:, None, None]
            output = output.masked_fill(broken & spoken, torch.nan)
            demix, mixing = (part.masked_fill(broken, torch.nan) for part in (demix, mixing))
        reference, dropped = mixture.reference, mixture.dropped
        return Fit(output, demix, mixing, status, reference, outcome.iterations, history, dropped)


def _aim(X: Tensor, cue: Cue | None, start: Tensor | None, sample_rate: float | None) -> Aim:
    if cue is not None and not isinstance(cue, Activity | Mask):
        if start is not None:
            raise ValueError("give either a cue or a start, not both")
        return Aim(steering_of(cue, X, sample_rate), None, "direction")
    vector = X.new_ones(()) if start is None else torch.as_tensor(start, device=X.device)
    if start is not None and not vector.isfinite().all():
        raise ValueError("start holds NaN or infinity")
    batch, bins, mics, _ = X.shape
    vector = check_broadcast(vector, "start", batch=batch, freq=bins, mic=mics)
    if cue is None:
        return Aim(vector, None, "nothing" if start is None else "start")
    return Aim(vector, presence_of(cue, X), "presence")


def _stack(residuals: list[Tensor], like: Tensor) -> Tensor:
    return torch.stack(residuals, 1) if residuals else like.real.new_zeros(len(like), 0)
