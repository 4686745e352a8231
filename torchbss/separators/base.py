"""A separator among its stages: arguments in, `Fit` out."""

from dataclasses import replace
from inspect import signature
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from .._util.axes import positions, window
from .._util.branches import maybe, worth_doing
from .._util.checks import (
    MAX_ITERATIONS,
    Lengths,
    check_broadcast,
    check_choice,
    check_count,
    check_filters,
    check_flag,
    check_lengths,
    check_range,
    check_spectra,
)
from .._util.eager import eager, tracked
from .._util.learned import Learned, Setting, current, hold_positive
from ..cues import Cue
from ..functional import Filters
from ..linalg import inverse
from ..ops import cleared, fused, valid
from ..ops.matrices import product
from ..priors import Gauss, check_prior
from ..rules import Rate
from ..stages import FaultDetector, Mixture, ProjectionBack, WienerPostFilter
from ..stages.base import Choice, Stage, call, check_stage, chosen, transformed
from ..stages.guidance import Aim, aim_of
from ..stages.mixture import analyse
from ..stages.screening import Clarity
from ..stages.start import distortionless
from ..stages.status import Status
from .fit import Fit, History, in_groups
from .loop import Iteration, iterate

# Two channels that have nothing in common may be two talkers, one to a channel.
SCREEN_FOR_ONE, SCREEN_FOR_SEVERAL = FaultDetector(2), FaultDetector(3)
SCALING, POSTFILTER = ProjectionBack(), WienerPostFilter()
# Such items get the reference.
COPIED = Status.TOO_SHORT | Status.DIVERGED | Status.NO_SPEECH | Status.WRONG_SOURCE


class Separator(Stage):
    """Base of the batch separators. A subclass supplies `iteration`, or with no loop `filters`.

    Args:
        n_iter: The number of iterations, or with `tol` their limit. None if there is no loop.
        tol: Stop an item when its gradient's norm is below this in every bin.
        prior: A module from power to weight; see `torchbss.priors`. `Gauss()` by default.
        step_size: A number, or a tensor or parameter with one value or one per iteration. None for
            an algorithm that has no such thing.
        learn_steps: Whether each iteration gets a step size of its own to learn, starting there.
        reference: The microphone whose image of each source is returned. By default the first
            that hears it, and is neither dead nor broken.
        start_filter: How the starting mixing vector becomes a filter: "delay_and_sum" or "mpdr".
        balance: How far the spectrum is flattened for the prior: 0 not at all, 1 fully.
        screen: Whether to leave out channels that crackle, click or drop out; or a module that
            says which to leave out.
    """

    # What `FrontEnd` does unless told otherwise.
    frame_seconds: ClassVar[float] = 0.032
    wants_exact_frames: ClassVar[bool] = False  # rather than a power of two
    wants_scaling: ClassVar[bool] = True
    wants_postfilter: ClassVar[bool] = False
    always_postfilters: ClassVar[bool] = False  # also when it is called without a `FrontEnd`
    follows_speech: ClassVar[bool] = False  # without a cue, rather than hold on to one talker

    step_size: Setting
    n_iter, tol, start_filter, balance = 0, None, "delay_and_sum", 0.5  # if there is no loop

    def __init__(
        self,
        n_iter: int | None = None,
        tol: float | None = None,
        prior: nn.Module | None = None,
        step_size: Rate | None = None,
        reference: int | None = None,
        start_filter: str = "delay_and_sum",
        balance: float = 0.5,
        screen: Choice = True,
        learn_steps: bool = False,
    ) -> None:
        super().__init__()
        self.reference = None if reference is None else check_count(reference, "reference")
        self.screen = check_stage(screen, "screen")
        if n_iter is None and type(self).iteration is Separator.iteration:
            return
        self.n_iter = check_count(n_iter, "n_iter", most=MAX_ITERATIONS)
        self.tol = None if tol is None else check_range(tol, "tol", "[0, inf)")
        self.prior = Gauss() if prior is None else check_prior(prior)
        if step_size is not None:
            hold_positive(self, "step_size", step_size)
        self.start_filter = check_choice(start_filter, "start_filter", ("delay_and_sum", "mpdr"))
        self.balance = check_range(balance, "balance", "[0, 1]")
        rates = self._rates()
        if check_flag(learn_steps, "learn_steps"):
            del self.step_size
            self.step_size = Learned(torch.tensor([float(rate) for rate in rates]))

    def iteration(self, mixture: Mixture, *settings: Tensor) -> Iteration:
        """Set the algorithm up for some items of the batch, given their share of `settings`."""
        raise NotImplementedError(f"{type(self).__name__} must define `filters` or `iteration`")

    def filters(self, mixture: Mixture, *settings: Tensor) -> Tensor | Filters:
        """Filters on the microphones, (batch, freq, source, mic) at any scale, or `Filters`."""
        return self._iterate(mixture, settings, keep=False)[0][-1]

    def sources(self, mics: int) -> int:
        """The number of outputs."""
        return mics

    def takes_turns(self, cue: Cue | None) -> bool:
        """Whether this cue gives each of its talkers an output, with a filter for each turn."""
        return False

    def settings(self, X: Tensor, sample_rate: float | None) -> tuple[Tensor, ...]:
        """Further inputs of the algorithm, batch axis first. Keywords of `estimate` arrive here."""
        return ()

    @eager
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
        scaling: Choice | None = None,
        postfilter: Choice | None = None,
        **keywords: Any,
    ) -> Fit:
        """Screen the channels, fit filters to each item, scale and apply them, and post-filter.

        Args:
            X: Complex spectra, (batch, freq, mic, frame).
            lengths: Valid frames per item. The rest is ignored, and zero in the output.
            cue: Whom to put first; see `torchbss.cues`. A direction takes the place of `start`.
            start: A guess at the target's mixing vector, which broadcasts to (batch, freq, mic).
                The default, ones, is a talker equally far from all microphones.
            history: Whether to return the filters and residual of every iteration.
            sample_rate: In Hz, for a `cue` or a frequency band. X must then be one-sided.
            scaling, postfilter: As for `FrontEnd`.
        """
        if unknown := keywords and keywords.keys() - signature(self.settings).parameters.keys():
            raise TypeError(f"{type(self).__name__} takes no argument {', '.join(sorted(unknown))}")
        X = check_spectra(X)
        is_one = self.sources(X.shape[2]) == 1
        screen = chosen(self.screen, SCREEN_FOR_ONE if is_one else SCREEN_FOR_SEVERAL)
        scaling = self.wants_scaling if scaling is None else check_stage(scaling, "scaling")
        scaler = chosen(scaling, SCALING)
        after = check_stage(
            self.always_postfilters if postfilter is None else postfilter, "postfilter"
        )
        options = sample_rate, self.reference, screen, self.start_filter == "mpdr", self.balance
        hints = start is not None, self._clarity(sample_rate)

        def fit(items: slice, X: Tensor, lengths: Tensor, *others: Any) -> Fit:
            masks = (None if mask is None else mask[..., : X.shape[3]] for mask in others[1:3])
            aim = Aim(others[0], *masks)
            mixture = analyse(X, lengths, aim, (cue, items), *options, *hints)
            return marked(self._fit(mixture, scaler, after, others[3:], history), lengths)

        inputs: tuple = X, check_lengths(lengths, X, "frame"), *aim_of(X, cue, start, sample_rate)
        inputs += self.settings(X, sample_rate, **keywords)
        return in_groups(fit, X.itemsize, X.shape[3], *inputs)

    def _clarity(self, sample_rate: float | None) -> Clarity | None:
        """What chooses between unlike channels, for a separator that knows speech."""
        return None

    def _fit(
        self,
        mixture: Mixture,
        scaling: nn.Module | None,
        after: Choice,
        settings: tuple,
        keep: bool,
    ) -> Fit:
        """Separate, and then post-filter."""
        found = self._separate(mixture, scaling, settings, keep, after is False)
        return postfiltered(found, mixture, chosen(after, POSTFILTER))

    def _separate(
        self,
        mixture: Mixture,
        scaling: nn.Module | None,
        settings: tuple,
        keep: bool,
        last_use: bool,
    ) -> Fit:
        """Find the filters, scale them and apply them."""
        if type(self).filters is Separator.filters:
            path, residuals, iterations = self._iterate(mixture, settings, keep)
        else:
            path, residuals = [_checked(self.filters(mixture, *settings), mixture)], []
            iterations = torch.zeros_like(mixture.status)
        weights = getattr(path[-1], "weights", path[-1]).detach()
        mixture.status = _with_divergence(weights.flatten(1, -3), mixture.status)
        if scaling is not None and isinstance(path[-1], Tensor):
            mixture.choose_references(or_reference(path[-1], mixture))

        def scaled(W: Tensor | Filters) -> Any:
            W = or_reference(W, mixture)
            return W if scaling is None else _checked(call(scaling, W, mixture), mixture)

        W, dtype = scaled(path[-1]), mixture.frames.dtype
        if isinstance(W, Filters):
            if keep:
                raise ValueError("history needs filters that are a tensor, not `Filters`")
            Y, W = mixture.apply(W), replace(W, weights=W.weights.to(dtype))
            return self._as_fit(mixture, Y, W, mixture.mixing_of(Y), iterations)
        rows, demix, mixing = _finished(W, mixture.colour, mixture.whiten, mixture.level, dtype)
        Y = mixture.frames.project(rows, last_use).spectra()
        found = self._as_fit(mixture, Y, demix, mixing, iterations)
        if not keep:
            return found
        steps = torch.stack([mixture.white(scaled(W)) @ mixture.whiten for W in path], 1)
        each = torch.stack(residuals, 1) if residuals else Y.real.new_zeros(len(Y), 0)
        return found._replace(history=History(steps.to(dtype), each))

    @staticmethod
    def _as_fit(mixture: Mixture, Y: Tensor, demix: Any, mixing: Tensor, iterations: Tensor) -> Fit:
        if (each := mixture.references) is None or each.shape[1] != Y.shape[2]:
            each = mixture.reference[:, None].repeat(1, Y.shape[2])
        first = each[:, 0].clone()
        return Fit(Y, demix, mixing, mixture.status, first, iterations, None, mixture.dropped, each)

    def _iterate(self, mixture: Mixture, settings: tuple, keep: bool) -> tuple[list, list, Tensor]:
        """The filters on the microphones and residuals that are kept, and the steps taken."""
        own = mixture.iterating(self.prior, self.sources(mixture.frames.channels))
        iteration = self.iteration(own, *settings)
        training = tracked(iteration.start, own.frames.data, *self.parameters(), *self.buffers())
        outcome = iterate(iteration, self._rates(), self.tol, keep, own.weighting, training)
        mixture.frames, D = outcome.frames, mixture.whiten
        if self.tol is not None:
            mixture.status = mixture.status | Status.NOT_CONVERGED.where(~outcome.stopped)
        path = [product(_checked(iteration.rows(W), mixture), D) for W in outcome.path]
        return path, outcome.residuals, outcome.iterations

    def _rates(self) -> list[Rate]:
        size = current(getattr(self, "step_size", 1.0))
        if not isinstance(size, Tensor):
            return [size] * self.n_iter
        rates = check_broadcast(size, "step_size", n_iter=self.n_iter)
        return [*rates] if tracked(rates) or is_compiling() or not rates.is_cpu else rates.tolist()


def _checked(W: Tensor | Filters, mixture: Mixture) -> Any:
    if isinstance(W, Filters):
        return W.checked(mixture.spectra)
    return check_filters(W, *mixture.spectra.shape[:3])


@fused(weights="freq source column", status="")
def _with_divergence(weights: Tensor, status: Tensor) -> Tensor:
    return status | Status.DIVERGED.where(~weights.sum((1, 2, 3)).isfinite())


@fused(W="freq source mic", L="freq mic mic", D="freq mic mic", level="freq 1 1")
def _finished(
    W: Tensor, L: Tensor, D: Tensor, level: Tensor, dtype: torch.dtype
) -> tuple[Tensor, ...]:
    """The filters on a mixture's frames, then on the microphones in use, and the mixing vectors."""
    rows = product(W, L)
    found = rows * inverse(level), rows @ D, L @ distortionless(rows).mH
    return tuple(part.to(dtype) for part in found)


def or_reference(W: Tensor | Filters, mixture: Mixture) -> Any:
    """For failed items, filters that give the reference microphone and then silence."""
    if not isinstance(W, Filters):
        return _or_selector(W, mixture.selector, mixture.status)
    if not worth_doing(COPIED.is_set(mixture.status)):
        return W
    weights = _or_selector(W.weights.flatten(1, -3), mixture.selector, mixture.status)
    return replace(W, weights=weights.view(W.weights.shape))


@fused(weights="freq source column", selector="1 1 mic", status="")
def _or_selector(weights: Tensor, selector: Tensor, status: Tensor) -> Tensor:
    fallback = window(selector, 3, 0, weights.shape[3]) * (positions(weights, 2) == 0)
    return torch.where(COPIED.is_set(status)[:, None, None, None], fallback, weights)


def postfiltered(fit: Fit, mixture: Mixture, postfilter: nn.Module | None) -> Fit:
    if postfilter is None:
        return fit
    Y = transformed("postfilter", postfilter, fit.output, mixture)
    Y = Y if postfilter is POSTFILTER else cleared(Y, mixture.lengths)
    if Y.shape[2] != fit.output.shape[2]:  # The filters no longer tell of these outputs.
        each = fit.reference[:, None].repeat(1, Y.shape[2])
        fit = fit._replace(demix=None, mixing=mixture.mixing_of(Y), references=each)
    return fit._replace(output=Y)


def marked(fit: Fit, lengths: Tensor) -> Fit:
    """With NaN for the items that held some."""
    if not maybe(fit.status & Status.NONFINITE):
        return fit
    broken = Status.NONFINITE.is_set(fit.status).view(-1, 1, 1, 1)
    inside = valid(lengths, fit.output.shape[3])[:, None, None]
    Y = fit.output.masked_fill(broken & inside, torch.nan)
    if isinstance(demix := fit.demix, Filters):
        items = broken.view(-1, *[1] * (demix.weights.ndim - 1))
        demix = replace(demix, weights=demix.weights.masked_fill(items, torch.nan))
    elif demix is not None:
        demix = demix.masked_fill(broken, torch.nan)
    return fit._replace(output=Y, demix=demix, mixing=fit.mixing.masked_fill(broken, torch.nan))
