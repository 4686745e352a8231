"""Where an utterance's samples lie, and reading them."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._util.checks import MAX_MICS
from .audio import File
from .sources import Source, open_source

# In seconds.
UNEVEN = 0.1  # The files of one recording may differ by this much, and are cut to the shortest.
MOST_UNEVEN = 5  # Up to this, and a quarter of the longest, the longest go on alone.
OVERSHOOT = 0.5  # An end may lie this far past the recording's, as in Kaldi.
ROUNDED = 0.01  # An end this near to the recording's is that, rounded.


class Track(NamedTuple):
    source: Source
    channels: tuple[int, ...] | None = None  # those to take of it; by default all

    @property
    def files(self) -> Sequence[Path]:
        return [self.source] if isinstance(self.source, Path) else getattr(self.source, "files", ())


class Stretch(NamedTuple):
    """From the start of some turns to their end, with all turns nearby as (speaker, start, end)."""

    start: float
    end: float
    turns: tuple[tuple[str, float, float], ...]


class Utterance(NamedTuple):
    id: str
    recording: str  # the id of what it is a part of
    tracks: tuple[Track, ...]
    start: float = 0.0  # in seconds
    end: float | None = None
    slots: tuple[int, ...] | None = None  # each channel's place in an array that may lack some
    missing: tuple[int, ...] = ()  # the places that it lacks
    speaker: str | None = None
    context: float = 0.0  # how much to listen to on either side
    turns: tuple[tuple[float, float], ...] = ()  # when its speaker is heard in the recording
    problem: str | None = None  # why it cannot be read
    picked: tuple[int, ...] | None = None  # the channels that its list selects, over all tracks
    # Other audio that its list pairs with it by time, by the key that names it there.
    companions: tuple[tuple[str, "Utterance"], ...] = ()
    # Of a turn: its speaker and its words as its list has them, and what it is enhanced with.
    label: str = ""
    text: str | None = None
    stretch: Stretch | None = None

    @property
    def unit(self) -> object:
        """The same for utterances that share their work."""
        return self.id if self.stretch is None else (self.recording, self.stretch.start)

    @property
    def files(self) -> list[Path]:
        return [path for track in self.tracks for path in track.files]


class Reader(ExitStack):
    """An open utterance with its context. Sample 0 is at `offset` in the recording.

    `kept` is the part of it that is the utterance itself. `channels` picks some by their place.
    If some files end early, all reach `shared`, and the channels at the indices `lasting` go on.
    Audio that has to be made first is kept in the folder `scratch`.
    """

    _channels: list[tuple[File, int]]

    def __init__(
        self,
        utterance: Utterance,
        channels: Sequence[int] | None = None,
        scratch: Path | None = None,
    ) -> None:
        super().__init__()
        if utterance.problem:
            raise ValueError(utterance.problem)
        self.utterance = utterance
        try:
            self._files = [
                self.enter_context(open_source(t.source, scratch)) for t in utterance.tracks
            ]
            self._choose_channels(channels)
            used = [*dict.fromkeys(file for file, _ in self._channels)]
            self.name, self.rate, self.subtype = used[0].name, _rate(used), used[0].subtype
            self._choose_samples(used)
        except BaseException:
            self.close()
            raise

    def read(self, start: int = 0, stop: int | None = None) -> Tensor:
        """(mic, sample)."""
        stop = self.samples if stop is None else stop
        wanted = {file for file, _ in self._channels}
        span = self.offset + start, self.offset + stop
        found = {
            file: _padded(file, *span, file.samples * (file in self._heard)) for file in wanted
        }
        return torch.stack([found[file][channel] for file, channel in self._channels])

    def _choose_channels(self, wanted: Sequence[int] | None) -> None:
        self.name = self._files[0].name
        every = [
            (file, channel)
            for file, track in zip(self._files, self.utterance.tracks, strict=True)
            for channel in (range(file.channels) if track.channels is None else track.channels)
        ]
        for file, channel in every:
            if channel >= file.channels:
                raise ValueError(f"{file.name} has no channel {channel}")
        if (picked := self.utterance.picked) is not None:
            if max(picked) >= len(every):
                raise ValueError(f"{self.name} has no channel {max(picked)}; they count from 0")
            every = [every[k] for k in picked]
        slots = self.utterance.slots or range(len(every))
        if len(slots) != len(every):
            raise ValueError(
                f"{self.name} and its fellows are named as one channel each, but hold more"
            )
        if unknown := {*(wanted or ())} - {*slots, *self.utterance.missing}:
            raise ValueError(f"{self.name} has no channel {min(unknown)}; they count from 0")
        chosen = [k for k, slot in enumerate(slots) if wanted is None or slot in wanted]
        if not chosen:
            raise ValueError(f"{self.name} has none of the channels {wanted}")
        if len(chosen) > MAX_MICS:
            raise ValueError(f"{self.name} has {len(chosen)} channels; the limit is {MAX_MICS}")
        self._channels, self.slots = [every[k] for k in chosen], tuple(slots[k] for k in chosen)
        self.is_partial = self.utterance.slots is not None or wanted is not None

    def _choose_samples(self, files: Sequence[File]) -> None:
        rate, utterance = self.rate, self.utterance
        short, *_, long = sorted([*files, files[0]], key=lambda file: file.samples)
        gap, total = (long.samples - short.samples) / rate, short.samples
        if gap > UNEVEN and (utterance.end is None or utterance.end > total / rate + ROUNDED):
            if gap > min(MOST_UNEVEN, long.samples / rate / 4):
                raise ValueError(f"{short.name} is {gap:.2f} s shorter than {long.name}")
            total = long.samples
        start, end = (
            utterance.start * rate,
            total if utterance.end is None else utterance.end * rate,
        )
        if start > total - 1 or end > total + OVERSHOOT * rate:
            span = f"{utterance.start:g} to {end / rate:g} s"
            raise ValueError(f"{self.name} ends at {total / rate:g} s, too early for {span}")
        start, stop = round(start), total if end > total - ROUNDED * rate else round(end)
        if stop <= start:
            raise ValueError(f"{utterance.id} holds no samples of {self.name}")
        context = round(utterance.context * rate)
        self.offset = max(start - context, 0)
        self.samples = min(stop + context, total) - self.offset
        self.kept = range(start - self.offset, stop - self.offset)
        # A file that lacks half of the utterance is silent throughout, and so a dead channel.
        self._heard = {file for file in files if file.samples >= min((start + stop) / 2, total)}
        ends = [(file in self._heard) * file.samples - self.offset for file, _ in self._channels]
        self.shared = min([self.samples, *(end for end in ends if end > 0)])
        self.lasting = [k for k, end in enumerate(ends) if end >= self.samples - UNEVEN * rate]


def _rate(files: Sequence[File]) -> int:
    for file in files:
        if file.rate != (first := files[0]).rate:
            raise ValueError(f"{file.name} is at {file.rate} Hz, but {first.name} at {first.rate}")
    return files[0].rate


def _padded(file: File, start: int, stop: int, end: int) -> Tensor:
    """With silence from `end` on."""
    found = file.read(min(start, end), min(stop, end))
    return found if stop <= end else pad(found, (0, stop - start - found.shape[1]))


def whole_file(path: Path) -> Utterance:
    return Utterance(path.stem, path.stem, (Track(path),))
