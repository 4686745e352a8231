"""From open utterances to their sources."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import copy, deepcopy
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .._util.checks import MAX_MICS, check_count, check_range
from .._util.trees import map_tensors
from ..cues import Activity, Cue, Direction, Mask, Turn
from ..data.utterance import Reader, Utterance
from ..metrics import input_sir
from ..ops import backend_for
from ..pipeline import BlockwiseFrontEnd, FrontEnd, Graphed, MeetingFrontEnd, StreamingFrontEnd
from ..pipeline.blocks import Fitter, block_length
from ..separators import Adaptive, Fit, Status
from ..stages.prediction import LEAD, predicted
from .config import Settings
from .memory import as_memory_error

WHOLE = 200_000_000  # channels times length, where blocks will not do
TOO_LARGE = "the samples are too large to process in single precision"


class Shift(NamedTuple):
    """A device that was put on the reference's clock, as in `Clocks`."""

    channels: tuple[int, ...]
    offset: float  # seconds
    ppm: float


class Piece(NamedTuple):
    """The next stretch of an utterance's sources. Channels go by their place in the array."""

    wave: Tensor  # (source, sample), on the CPU
    status: Status
    reference: int | None = None
    dropped: tuple[int, ...] = ()
    shifts: tuple[Shift, ...] = ()
    turns: list[Turn] | None = None  # of the whole utterance, if they were sought


class Engine:
    """Threads may share one. They take turns at the device if given a lock as `turn`.

    One that `diarises` finds the talkers of each utterance, and gives an output for each.
    """

    def __init__(self, settings: Settings, diarises: bool = False) -> None:
        self.settings = settings
        self.scratch: Path | None = None  # see `Reader`
        self.turn: AbstractContextManager = nullcontext()
        self.channels, limit = settings.config["channels"], settings.config["max_samples"]
        if self.channels is not None:
            if not isinstance(self.channels, list):
                raise ValueError(f"channels must be a list such as [0,1], got {self.channels!r}")
            self.channels = [check_count(channel, "channels") for channel in self.channels]
        self.limit = None if limit is None else int(check_range(limit, "max_samples"))
        self._fronts: dict[tuple, FrontEnd | StreamingFrontEnd] = {}
        self._graphs: dict[FrontEnd | StreamingFrontEnd, Graphed] = {}
        self.diarises = diarises

    def open(self, utterance: Utterance) -> Reader:
        return Reader(utterance, self.channels, self.scratch)

    def describe(self, mics: int) -> str:
        backend = backend_for(self.settings.device, torch.complex64, mics)
        path = "plain torch" if backend == "torch" else f"{backend.capitalize()} kernels"
        return f"{type(self.settings.separator).__name__} on {self.settings.device}, {path}"

    @property
    def needs_target(self) -> bool:
        return getattr(self.settings.separator, "preconditioner", None) == "oracle"

    @property
    def most_sources(self) -> int:
        separator = self.settings.separator
        if self.diarises:
            return MAX_MICS
        if isinstance(separator, Adaptive) or hasattr(separator, "n_src"):
            return getattr(separator, "n_src", None) or MAX_MICS
        return separator.sources(MAX_MICS)

    def is_short(self, reader: Reader) -> bool:
        """Whether it is fitted whole, and so can share a batch."""
        is_online = isinstance(self.settings.separator, Adaptive)
        is_special = is_online or self.diarises or self._is_uneven(reader)
        return not is_special and reader.samples <= self.block(reader)

    def pieces(self, reader: Reader, target: Tensor | None = None) -> Iterator[Piece]:
        """An utterance of any length. `target` is its talker's image, for the oracle."""
        if self.is_short(reader):
            yield from self.batch([reader], [reader.read()], target)
            return
        position, front = 0, self.front_end(reader)
        if self.diarises:
            yield from self._talkers(front, reader)
            return
        run: Any = self._streamed if isinstance(front, StreamingFrontEnd) else self._in_blocks
        for piece in self._to_the_end(reader) if self._is_uneven(reader) else run(front, reader):
            start, stop = (
                max(edge - position, 0) for edge in (reader.kept.start, reader.kept.stop)
            )
            position += piece.wave.shape[1]
            yield piece._replace(wave=piece.wave[:, start:stop])

    def batch(
        self, readers: Sequence[Reader], waves: Sequence[Tensor], target: Tensor | None = None
    ) -> list[Piece]:
        """Short utterances of one rate and array. A batch too large for the device is split."""
        try:
            fit = self.fit(self.front_end(readers[0]), waves, self.cue(readers), target)
        except MemoryError:
            if len(readers) == 1:
                raise
        else:
            return [
                piece_of(fit, k, reader.slots, slice(reader.kept.start, reader.kept.stop))
                for k, reader in enumerate(readers)
            ]
        # Out here, the error no longer holds on to the memory of the attempt.
        halves = slice(len(readers) // 2), slice(len(readers) // 2, None)
        return [piece for half in halves for piece in self.batch(readers[half], waves[half])]

    def front_end(self, reader: Reader) -> Any:
        """For its rate, and with the reference counted among the channels that it has."""
        wanted = self.settings.separator.reference
        if wanted is not None and reader.is_partial:
            if wanted not in (*reader.slots, *reader.utterance.missing):
                raise ValueError(f"reference is {wanted}, but the mics are {list(reader.slots)}")
            wanted = reader.slots.index(wanted) if wanted in reader.slots else 0
        if (key := (reader.rate, wanted)) not in self._fronts:
            front = deepcopy(self.settings.front_end(reader.rate))
            front.separator.reference = wanted
            self._fronts[key] = front
        return self._fronts[key]

    def block(self, reader: Reader) -> int:
        """The most samples to fit at once."""
        mics, whole = len(reader.slots), self.limit or WHOLE
        if not self._needs_whole:
            return block_length(reader.name, mics, reader.samples, reader.rate, self.limit)
        if reader.samples * mics > whole:
            raise ValueError(
                f"{reader.name} has {mics} x {reader.samples} samples, "
                f"more than max_samples={whole}, and --mask and --target need it whole"
            )
        return whole // mics

    def cue(self, readers: Sequence[Reader]) -> Cue | None:
        first, cue = readers[0], self.settings.cue
        if first.utterance.turns:
            each = [_activity(reader) for reader in readers]
            return Activity(pad_sequence([a.values[0] for a in each], True), each[0].rate)
        if isinstance(cue, Direction) and first.is_partial and len(cue.mics) > max(first.slots):
            return Direction(cue.mics[list(first.slots)], cue.towards)
        if isinstance(cue, Tensor) and first.is_partial and cue.shape[-1] > max(first.slots):
            return cue[..., list(first.slots)]
        return cue

    @torch.inference_mode()
    @as_memory_error()
    def fit(
        self,
        front: FrontEnd,
        waves: Sequence[Tensor],
        cue: Cue | None,
        target: Tensor | None = None,
    ) -> Fit:
        """With its results on the CPU."""
        device, lengths = self.settings.device, [wave.shape[1] for wave in waves]
        batch, keywords = waves[0][None], {}
        if len(waves) > 1:
            shape = len(waves), len(waves[0]), max(lengths)
            batch = batch.new_zeros(shape, pin_memory=device.type == "cuda")
            for row, wave in zip(batch, waves, strict=True):
                row[:, : wave.shape[1]] = wave
        batch = _uploaded(batch, device)
        with self.turn:
            if target is not None and self.needs_target:
                target = target[None].to(device)
                keywords["sir"] = input_sir(front.stft(target), front.stft(batch - target))
            fit = self._graphed(front).estimate(batch, lengths, cue, **keywords)
            return map_tensors(Tensor.cpu, fit)

    def fitter(self, front: FrontEnd) -> Fitter:
        return lambda wave, cue: self.fit(front, [wave], cue)

    def _graphed(self, front: FrontEnd | StreamingFrontEnd) -> Any:
        if self.settings.device.type != "cuda":
            return front
        return self._graphs.get(front) or self._graphs.setdefault(front, Graphed(front))

    @property
    def _needs_whole(self) -> bool:
        """A mask or a target lies on the whole recording, which then cannot be done in parts."""
        return self.needs_target or isinstance(self.settings.cue, Mask)

    def _is_uneven(self, reader: Reader) -> bool:
        return reader.shared < reader.samples and not self._needs_whole

    def _to_the_end(self, reader: Reader) -> Iterator[Piece]:
        """What all channels share, and then the rest. Padded, a channel would pass for broken."""
        head, last = copy(reader), list[Tensor]()
        head.samples, head.kept = reader.shared, range(reader.shared)
        for piece in self.pieces(head):
            last = [torch.cat([*last, piece.wave], 1)[:, -LEAD * reader.rate :]]
            yield piece
        wave = reader.read(reader.shared - last[0].shape[1])[reader.lasting]
        known = last[0].shape[1]
        rest = predicted(last[0], wave[:, :known], wave, reader.rate)[:, known:]
        yield piece._replace(wave=rest)

    @torch.inference_mode()
    def _in_blocks(self, front: FrontEnd, reader: Reader) -> Iterator[Piece]:
        blockwise, fit = BlockwiseFrontEnd(front, self.limit), self.fitter(front)
        for found in blockwise.fits(reader.read, reader.samples, self.cue([reader]), fit):
            yield piece_of(found, 0, reader.slots)

    @torch.inference_mode()
    def _talkers(self, front: FrontEnd, reader: Reader) -> Iterator[Piece]:
        def read(start: int, stop: int) -> Tensor:
            return reader.read(start, stop).to(self.settings.device)

        meeting = MeetingFrontEnd(front, self.settings.config["meeting"]["talkers"], self.limit)
        with self.turn:
            turns, fits = meeting.fits(read, reader.samples, None, self.fitter(front))
        for found in fits:
            yield piece_of(found, 0, reader.slots)._replace(turns=turns)

    def _streamed(self, front: StreamingFrontEnd, reader: Reader) -> Iterator[Piece]:
        edges = [*range(0, reader.samples, self.block(reader)), reader.samples]
        chunks = ((reader.read(start, stop), stop == edges[-1]) for start, stop in pairwise(edges))
        return self.stream(front, chunks, self.cue([reader]))

    @torch.inference_mode()
    def stream(
        self, front: StreamingFrontEnd, chunks: Iterable[tuple[Tensor, bool]], cue: Cue | None
    ) -> Iterator[Piece]:
        """A chunk is a wave (mic, sample), and whether it is the last."""
        state = None
        for wave, is_last in chunks:
            with self.turn:
                y, state = self._graphed(front)(wave[None].to(self.settings.device), state, cue)
                y = torch.cat([y, front.flush(state)], 2) if is_last else y
                piece, cue = Piece(y[0].cpu(), Status(int(state.status))), None
            yield piece


def _uploaded(batch: Tensor, device: torch.device) -> Tensor:
    """A pinned batch goes on a stream of its own, while the card works on another thread's."""
    if device.type != "cuda" or not batch.is_pinned():
        return batch.to(device)
    with torch.cuda.stream(_upload_stream(device)):
        return batch.to(device)


@cache
def _upload_stream(device: torch.device) -> torch.cuda.Stream:
    """Torch hands out the same few streams of each priority, and graphs are captured on others."""
    return torch.cuda.Stream(device, priority=-1)


def _activity(reader: Reader) -> Activity:
    start, end = reader.offset / reader.rate, (reader.offset + reader.samples) / reader.rate
    spans = [(max(a, start) - start, min(b, end) - start) for a, b in reader.utterance.turns]
    return Activity.of_segments([(a, b) for a, b in spans if a < b])


def piece_of(fit: Fit, item: int, slots: Sequence[int], kept: slice = slice(None)) -> Piece:
    dropped = tuple(slots[k] for k in fit.dropped[item].nonzero().flatten().tolist())
    status, reference = Status(int(fit.status[item])), slots[int(fit.reference[item])]
    devices = defaultdict(list)
    if fit.clocks is not None:
        for slot, *clock in zip(slots, *(v[item].tolist() for v in fit.clocks[:2]), strict=True):
            devices[tuple(clock)].append(slot)
    shifts = (
        Shift(tuple(own), round(offset, 5), round(1e6 * drift, 2))
        for (offset, drift), own in devices.items()
        if offset or drift
    )
    return Piece(fit.output[item, :, kept], status, reference, dropped, tuple(shifts))


def check(status: Status) -> None:
    if Status.NONFINITE in status:
        raise ValueError(TOO_LARGE)
    if Status.DIVERGED in status:
        raise ValueError("the iteration diverged; try a smaller separator.step_size")
