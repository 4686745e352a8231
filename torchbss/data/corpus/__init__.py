"""The field's corpus formats. Each lists its utterances, and describes outputs in its own terms."""

from pathlib import Path

from ..utterance import Utterance
from .base import Corpus, Output, is_manifest, json_entries
from .folder import Folder
from .kaldi import Kaldi
from .nemo import KEYS, NeMo
from .turns import cut_into_turns

__all__ = ["Corpus", "Output", "cut_into_turns", "is_corpus", "open_corpus", "paired"]


def is_corpus(path: Path) -> bool:
    """Whether it is more than an audio file."""
    return path.is_dir() or is_manifest(path) or path.name.lower().endswith(".scp")


def open_corpus(path: Path, allow_pipes: bool = False, pattern: str | None = None) -> Corpus:
    """A folder, a Kaldi directory or list, a NeMo or Lhotse manifest, or one audio file.

    `pattern` says how a folder's files for one channel each are named.
    """
    corpus = _open(path, allow_pipes, pattern)
    if not corpus.utterances:
        raise ValueError(f"{path} holds no audio")
    return corpus


def paired(corpus: Corpus, other: Corpus, ending: str = "") -> dict[str, Utterance]:
    """Each utterance's counterpart: the one with its id, or its recording's, and the `ending`."""
    whole, found = {u.id: u for u in other.utterances}, {}
    is_pair = len(corpus.utterances) == len(whole) == 1
    for u in corpus.utterances:
        part, recording = whole.get(u.id + ending), whole.get(u.recording + ending)
        if part is not None and (part is not recording or part.start or part.end or u.start):
            found[u.id] = part
        elif recording is not None:
            found[u.id] = recording._replace(start=u.start, end=u.end)
        elif is_pair:
            found[u.id] = other.utterances[0]
        else:
            found[u.id] = u._replace(problem=f"{other.path} has no {u.id}{ending}")
    return found


def _open(path: Path, allow_pipes: bool, pattern: str | None) -> Corpus:
    if path.is_dir():
        return (
            Kaldi(path / "wav.scp", allow_pipes)
            if (path / "wav.scp").exists()
            else Folder(path, pattern)
        )
    if path.suffix.lower() == ".scp":
        return Kaldi(path, allow_pipes)
    if not is_corpus(path):
        return Folder(path)
    entries = json_entries(path)
    if not entries or entries[0][1].keys() & KEYS:
        return NeMo(path, entries)
    if not entries[0][1].keys() & {"sources", "recording", "tracks"}:
        raise ValueError(
            f"{entries[0][0]}: expected NeMo's audio_filepath, or a Lhotse recording or cut"
        )
    try:
        from .lhotse import Lhotse
    except ImportError as error:
        raise ValueError(f"{path} needs the extra torchbss[lhotse]: {error}") from error
    return Lhotse(path, entries, allow_pipes)
