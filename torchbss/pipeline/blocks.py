"""A long recording as overlapping blocks, joined so that each output stays with its talker."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise

import torch
from torch import Tensor, nn

from .._util.checks import check_count, check_wave
from .._util.eager import eager
from ..cues import Activity, Cue, Mask, part_of, talkers_in
from ..linalg import abs2, inverse
from ..objectives import best_pairs
from ..separators import Fit, Status
from ..stages.clocks import Clocks, Read, aligned_reading
from ..stages.excerpts import excerpts
from ..stages.stft import STFT
from .frontend import FrontEnd

BLOCK = 8_000_000  # channels times samples
# In seconds.
LEAST_BLOCK = 10
OVERLAP = 2

TELLING = 0.05  # Activity says whom to follow in a block if it is on, and off, for this share.
EARLIER_BLOCKS = 16  # whose filters tell which output is whose

Fitter = Callable[[Tensor, Cue | None], Fit]  # from samples, (mic, sample), and a cue


class BlockwiseFrontEnd(nn.Module):
    """A front end for recordings of any length, in the memory that one block takes.

    Args:
        front: `FrontEnd()` by default.
        max_samples: Channels times length in a block. By default 8,000,000, and at least 10 s.
    """

    def __init__(self, front: FrontEnd | None = None, max_samples: int | None = None) -> None:
        super().__init__()
        if not isinstance(front, FrontEnd | None):
            raise TypeError(f"front must be a FrontEnd, got {type(front).__name__}")
        self.front = FrontEnd() if front is None else front
        self.max_samples = max_samples and check_count(max_samples, "max_samples", least=1)

    @eager
    def forward(self, wave: Tensor, cue: Cue | None = None) -> Tensor:
        """(batch, mic, sample) to (batch, source, sample)."""
        outputs = []
        if isinstance(cue, Activity) and len(cue.values) not in (1, len(wave)):
            raise ValueError(f"activity has {len(cue.values)} items, but the batch has {len(wave)}")
        for k, item in enumerate(check_wave(wave)):
            own = part_of(cue, slice(k, k + 1))
            fits = self.fits(lambda a, b, x=item: x[:, a:b], item.shape[1], own)  # type: ignore
            outputs.append(torch.cat([fit.output for fit in fits], 2))
        return torch.cat(outputs).to(wave.dtype)

    def fits(
        self,
        read: Read,
        samples: int,
        cue: Cue | None = None,
        fit: Fitter | None = None,
        span: range | None = None,
    ) -> Iterator[Fit]:
        """A `Fit` for each block of one recording. Their outputs follow each other.

        Args:
            read: Gives the samples from a start to a stop, (mic, sample).
            fit: Runs the front end on those and a cue, if that takes more than calling it.
            span: The samples that are wanted, by default all.
        """
        fit = fit or (lambda wave, cue: self.front.estimate(wave[None], None, cue))
        mics, rate = len(read(0, 1)), self.front.sample_rate
        size = block_length("the recording", mics, samples, rate, self.max_samples)
        if samples <= size and span is None:
            yield fit(read(0, samples), cue)
            return
        if isinstance(cue, Activity) and cue.rate is None and cue.values.shape[-1] == samples:
            cue = Activity(cue.values, rate)
        if isinstance(cue, Mask) or (isinstance(cue, Activity) and cue.rate is None):
            raise ValueError("a cue for each frame needs the recording whole: raise max_samples")
        read, clocks = self.aligned(read, samples, cue)
        span, overlap = span or range(samples), round(OVERLAP * rate)
        count = math.ceil((len(span) - overlap) / (size - overlap)) if len(span) > size else 1
        edges = [span.start + (len(span) - overlap) * k // count for k in range(count + 1)]
        rise = torch.sin(math.pi / 2 * (torch.arange(overlap) + 0.5) / overlap) ** 2
        earlier, anchor, tail = deque[Tensor](maxlen=EARLIER_BLOCKS), None, None
        # Turns say who is who in every block, and for whoever is speaking that does not matter.
        if not (is_settled := self.front.takes_turns(cue) or self.front.follows_speech(cue)):
            survey, anchor = _survey(fit, read, samples, rate, size, cue)
            earlier.append(survey)
        for start, stop in pairwise(edges):
            own = _activity(cue, torch.arange(start, stop + overlap), rate)
            is_telling = own and ((own.values.mean(-1) - 0.5).abs() < 0.5 - TELLING).all()
            found = fit(read(start, stop + overlap), own if is_settled or is_telling else anchor)
            found, order = found.aligned_by(clocks), [*range(found.output.shape[1])]
            if not is_settled:
                order = _order(found, earlier, tail, fixed=talkers_in(anchor))
                earlier.append(_rows(found)[:, order])
            y = found.output[0, order]
            if tail is not None:
                y = torch.cat([tail.lerp(y[:, :overlap], rise.to(y)), y[:, overlap:]], 1)
            tail = y[:, -overlap:].clone()
            yield found._replace(output=y[None] if stop == edges[-1] else y[None, :, :-overlap])

    def aligned(self, read: Read, samples: int, cue: Cue | None) -> tuple[Read, Clocks | None]:
        """The recording on one clock, as far as the front end would put it there."""
        if (rules := self.front.alignment(len(read(0, 1)), cue)) is None:
            return read, None
        return aligned_reading(read, samples, self.front.sample_rate, *rules)


def block_length(name: object, mics: int, samples: int, rate: float, limit: int | None) -> int:
    """The most samples of a recording to fit at once."""
    least = math.ceil(LEAST_BLOCK * rate)
    size = (limit or max(BLOCK, least * mics)) // mics
    if size < min(least, samples):
        raise ValueError(
            f"{name} has {mics} x {samples} samples, more than max_samples={limit}, "
            f"and blocks need {LEAST_BLOCK} s"
        )
    return size


def _survey(
    fit: Fitter, read: Read, samples: int, rate: float, size: int, cue: Cue | None
) -> tuple[Tensor, Cue | None]:
    """Filters for excerpts from all over the recording, and a cue that holds its cued talkers."""
    wave, times = excerpts(read, samples, rate, size)
    activity = _activity(cue, times, rate)
    found = fit(wave, activity or cue)
    if activity is None and (cue is not None or found.output.shape[1] > 1):
        return _rows(found), cue
    if (Status.SILENT | Status.NONFINITE | Status.NO_SPEECH).is_set(found.status):
        return _rows(found), None
    return _rows(found), found.mixing[..., : max(talkers_in(cue), 1)]


def _rows(found: Fit) -> Tensor:
    """Plain filters, (freq, source, mic), that tell the talkers apart."""
    if isinstance(found.demix, Tensor):
        return found.demix[0].detach()
    return torch.linalg.pinv(found.mixing[0].detach().nan_to_num())


@torch.no_grad()
def _order(found: Fit, filters: Iterable[Tensor], tail: Tensor | None, fixed: int) -> list[int]:
    """Which of a block's outputs goes where. A cue has settled the first `fixed`.

    An output belongs with the earlier filters that pass its talker, which outlast any pause, and
    with the `tail` of the last block that it repeats, which follows a talker who moves.
    """
    y = found.output[0]
    if len(y) <= fixed + 1:
        return [*range(len(y))]
    passed = _shares(abs2(torch.stack([*filters]) @ found.mixing), 2).mean(0)
    # Faint bins count for less: a fit may have two talkers the wrong way round up there.
    n_fft, power = 2 * len(passed) - 2, y.square().mean(1)
    spectra = torch.stack(
        [abs2(STFT(n_fft, n_fft // 2)(x[None, None])).sum(3).flatten() for x in y], 1
    )
    scores = (passed * _shares(spectra.sqrt(), 0)[:, None]).sum(0) * _shares(power, 0)
    if tail is not None:
        shared = tail @ y[:, : tail.shape[1]].T / tail.shape[1]
        scores += shared * inverse(tail.square().mean(1).sum() + power.sum())
    return [*range(fixed), *(fixed + k for k in best_pairs(scores[fixed:, fixed:])[1])]


def _shares(values: Tensor, axis: int) -> Tensor:
    return values * inverse(values.sum(axis, keepdim=True))


def _activity(cue: Cue | None, times: Tensor, rate: float) -> Activity | None:
    """At these samples, if the cue is such."""
    return cue.at(times, rate) if isinstance(cue, Activity) else None
