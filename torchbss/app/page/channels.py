"""What became of each channel, and why."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import torch

from ...data.sources import name_of
from ...data.utterance import Reader
from ...pipeline.blocks import BLOCK
from ...stages.channels import Channels
from ...stages.faults import FaultDetector
from ...stages.screening import screen_channels
from ...stages.status import Status
from ..engine import Engine
from ..outputs import Saved
from .media import chunks

REASONS = {
    Status.DEAD_CHANNEL: "it is dead",
    Status.BROKEN_CHANNEL: "it crackles, clicks or drops out",
    Status.PROCESSED_CHANNEL: "it is a processed mix of others",
    Status.UNALIGNED_CHANNEL: "its device could not be aligned with the others",
    Status.DEPENDENT_CHANNEL: "it only repeats others",
}


class Channel(NamedTuple):
    number: int
    is_used: bool
    remark: str
    level: float | None = None  # RMS, in dB re full scale
    file: str = ""  # if each channel has its own


def channels_of(reader: Reader, saved: Saved, engine: Engine) -> list[Channel]:
    energy = torch.zeros(len(reader.slots)).double()
    for wave in chunks(reader):
        energy += wave.double().square().sum(1)
    levels = (10 * (energy / len(reader.kept)).log10()).tolist()
    utterance, reasons, found = reader.utterance, _reasons(reader, saved, engine), {}
    names = [Path(name_of(track.source)).name for track in utterance.tracks]
    files = dict(zip(utterance.slots, names, strict=False)) if utterance.slots else {}
    for slot in range(max([*reader.slots, *utterance.missing])):
        found[slot] = Channel(slot, False, "it was not selected")
    for slot in utterance.missing:
        found[slot] = Channel(slot, False, "its file is missing")
    for slot, level in zip(reader.slots, levels, strict=True):
        remarks = [reasons[slot]] if slot in reasons else []
        remarks += ["the reference"] * (slot == saved.reference)
        remarks += ["moved to the reference's clock" for s in saved.shifts if slot in s.channels]
        remark = "; ".join(remarks)
        found[slot] = Channel(slot, slot not in reasons, remark, level, files.get(slot, ""))
    return sorted(found.values())


def _reasons(reader: Reader, saved: Saved, engine: Engine) -> dict[int, str]:
    """A fit tells which channels it dropped and which faults it met, but not which had which."""
    met = [flag for flag in REASONS if flag in saved.status]
    if not met or (saved.dropped and len(met) == 1):
        return {slot: REASONS[flag] for slot in saved.dropped for flag in met}
    found = {
        slot: own
        for slot, flags in _faults(reader, engine).items()
        # It does not list a channel that repeats others, and a stream lists none.
        if slot in saved.dropped or saved.reference is None or Status.DEPENDENT_CHANNEL in flags
        if (own := [flag for flag in met if flag in flags])
    }
    rest = [f for f in met if not any(f in own for own in found.values())] or met
    reasons = dict.fromkeys(saved.dropped, ", or ".join(map(REASONS.__getitem__, rest)))
    return reasons | {slot: REASONS[own[0]] for slot, own in found.items()}


def _faults(reader: Reader, engine: Engine) -> dict[int, set[Status]]:
    """By screening the channels once more."""
    stft, faults = engine.front_end(reader).stft, defaultdict(set)
    parts = -(-reader.samples * len(reader.slots) // BLOCK)
    for part in range(parts):
        X = stft(reader.read(*(reader.samples * k // parts for k in (part, part + 1)))[None])
        found = Channels(X, lengths := torch.tensor([X.shape[3]]))
        screen_channels(found, FaultDetector(), X, lengths, None)
        for flag, mask in {
            Status.DEAD_CHANNEL: found.dead,
            Status.BROKEN_CHANNEL: found.broken,
            Status.PROCESSED_CHANNEL: found.processed,
            Status.DEPENDENT_CHANNEL: found.dependent,
        }.items():
            for k in mask[0].nonzero().flatten().tolist():
                faults[reader.slots[k]].add(flag)
    return faults
