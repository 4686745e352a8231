"""What is to be scored: recordings with what is known of their talkers."""

import re
import zipfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ...cues import Activity, Turn
from ...data import files
from ...data.corpus import Corpus, open_corpus, paired
from ...data.corpus.turn_lists import Turns
from ...data.corpus.turns import turns_by_recording
from ...data.resampling import resample
from ...data.utterance import UNEVEN, Reader, Utterance
from ..engine import Engine
from ..notes import note


class Said(NamedTuple):
    turn: Turn
    text: str | None


class Case(NamedTuple):
    wave: Tensor  # (mic, sample)
    rate: int
    images: Tensor | None  # (talker, mic or 1, sample)
    text: str | None
    reader: Reader | None = None  # closed; for its array's layout
    outputs: Tensor | None = None  # (source, sample), if they are given
    dry: Tensor | None = None  # (talker, sample), each without the room
    turns: list[Said] | None = None  # of a meeting


def cases(
    path: Path,
    references: Sequence[Path],
    text: Path | None,
    outputs: Path | None,
    engine: Engine,
    pattern: str | None,
    turns: Path | None,
) -> dict[str, Callable[[], Case]]:
    """A loader for each id."""
    config, texts = engine.settings.config, {} if text is None else files.table(text)
    if scenes := sorted(path.glob("*.npz")) if path.is_dir() else [path] * (path.suffix == ".npz"):
        if references or outputs or turns or config["channels"] is not None:
            raise ValueError(
                "--references, --outputs, --turns and channels= are not for .npz scenes"
            )
        load = partial(_scene, talkers=config["talkers"], meetings=engine.settings.takes_turns)
        return {scene.stem: partial(load, scene, texts.get(scene.stem)) for scene in scenes}
    opened = partial(open_corpus, allow_pipes=config["allow_pipes"], pattern=pattern)
    corpus = opened(path)
    if turns is not None:
        if references or outputs or text or not engine.settings.takes_turns:
            raise ValueError(
                "--turns needs separator=speech or gss, and no --references, --outputs or --text"
            )
        listed, keys = turns_by_recording(recordings := corpus.recordings(), turns)
        return {
            r.id: partial(_meeting, engine, r, listed.get(keys.get(r.id, ""))) for r in recordings
        }
    texts = corpus.texts() if text is None else texts
    images = [paired(corpus, opened(other)) for other in references]
    given = [] if outputs is None else _outputs(corpus, opened(outputs))
    without = [u.id for u in corpus.utterances if u.id not in texts]
    if len(without) == len(corpus.utterances) and (text is not None or not references):
        raise ValueError(f"scoring needs --references, or transcripts under ids like {without[0]}")
    if texts and without:
        note(f"WER leaves out {len(without)} utterances with no transcript, such as {without[0]}")
    return {
        u.id: partial(_recording, engine, u, texts.get(u.id), images, given)
        for u in corpus.utterances
    }


def _outputs(corpus: Corpus, outputs: Corpus) -> list[dict[str, Utterance]]:
    """Those of `enhance`, or the sources of `separate`."""
    endings = {match[0] for u in outputs.utterances if (match := re.search(r"_source\d+$", u.id))}
    return [paired(corpus, outputs, ending) for ending in sorted(endings) or [""]]


def _recording(
    engine: Engine,
    utterance: Utterance,
    text: str | None,
    images: Sequence[dict[str, Utterance]],
    outputs: Sequence[dict[str, Utterance]],
) -> Case:
    with engine.open(utterance) as reader:
        if reader.samples > engine.block(reader):
            raise ValueError(
                f"{reader.name} is too long to score whole; segment it, or raise max_samples"
            )
        wave = reader.read()
    talkers = [_like(image[utterance.id], reader) for image in images]
    if len({len(talker) for talker in talkers}) > 1:
        raise ValueError("its references must all have one channel, or all of them")
    found = [output[utterance.id] for output in outputs]
    present = [output for output in found if not output.problem] or found[:1]
    sources = torch.cat([_like(output, reader)[:1] for output in present]) if found else None
    return Case(wave, reader.rate, torch.stack(talkers) if talkers else None, text, reader, sources)


def _meeting(engine: Engine, recording: Utterance, turns: Turns | None) -> Case:
    if not turns:
        raise ValueError("--turns has none for it")
    said = [
        Said(Turn(k, *span), text)
        for k, speaker in enumerate(sorted(turns))
        for span, text in turns[speaker].items()
    ]
    with engine.open(recording) as reader:
        return Case(reader.read(), reader.rate, None, None, reader, turns=said)


def _like(utterance: Utterance, recording: Reader) -> Tensor:
    """At the recording's rate and length, with one channel or with the same ones."""
    with Reader(utterance) as reader:
        if abs(reader.samples / reader.rate - recording.samples / recording.rate) > UNEVEN:
            raise ValueError(f"{reader.name} must be as long as {recording.name}")
        wave = resample(reader.read(), reader.rate, recording.rate)
    if len(wave) > 1:
        if not set(recording.slots) <= set(reader.slots):
            raise ValueError(f"{reader.name} must have one channel, or those of {recording.name}")
        wave = wave[[*map(reader.slots.index, recording.slots)]]
    return pad(wave, (0, recording.samples - wave.shape[1]))


def _scene(path: Path, text: str | None, talkers: int, meetings: bool) -> Case:
    try:
        with files.explained("read", path), np.load(path, allow_pickle=False) as scene:
            found: dict[str, Any] = dict(scene)
        said = _said(found) if meetings and "turns" in found else None
        talkers = talkers if said is None else 1 + max(one.turn.talker for one in said)
        images, rate = torch.from_numpy(found["images"]).float(), int(found["rate"])
        dry = torch.from_numpy(found["dry"]).float()[:talkers] if "dry" in found else None
    except (KeyError, TypeError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(
            f"{path} must hold images, (source, mic, sample), and rate; turns are (turn, 3)"
        ) from error
    if images.ndim != 3 or len(images) < talkers or not images.isfinite().all():
        raise ValueError(f"{path} must hold {talkers} or more finite images, (source, mic, sample)")
    if dry is not None and (dry.shape != (talkers, images.shape[2]) or not dry.isfinite().all()):
        raise ValueError(f"dry in {path} must be finite, (talker, sample), and as long as images")
    text = text or str(found.get("text", "")) or None
    return Case(images.sum(0), rate, images[:talkers], text, dry=dry, turns=said)


def _said(scene: dict[str, Any]) -> list[Said]:
    Activity.of_turns(turns := scene["turns"].tolist())  # It checks them.
    texts = [*map(str, scene["text"])] if "text" in scene else [None] * len(turns)
    return [Said(Turn(int(k), a, b), text) for (k, a, b), text in zip(turns, texts, strict=True)]
