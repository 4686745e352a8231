"""Whether a file may be replaced: only if torchbss wrote it, or if nothing would be lost."""

import os
import re
from collections.abc import Iterable, Mapping
from io import BytesIO
from pathlib import Path

from . import audio, files
from .sources import open_source

# An output outside a corpus has no journal, so it carries a hash of itself as its comment.
UNSEALED = "torchbss " + "0" * 32
SEAL = re.compile(rb"torchbss ([0-9a-f]{32})")
HEADER = 4096  # bytes in which a comment lies
ROUNDING = 1e-3  # of the peak: how far two runs with the same settings may differ
BLOCK = 1 << 20


def seal(path: Path, draft: Path) -> None:
    """Fill in the hash of a draft with the comment UNSEALED, if it may take the path's place."""
    stated = _stated(path) if path.is_file() else None
    if stated is None or stated != _digest(path):
        check_nothing_is_lost(path, draft, may_be_older=stated is None)
    with draft.open("r+b") as file:
        place, digest = file.read(HEADER).index(UNSEALED.encode()), _digest(draft)
        file.seek(place)
        file.write(b"torchbss " + digest)


def _stated(path: Path) -> bytes | None:
    with path.open("rb") as file:
        return found[1] if (found := SEAL.search(file.read(HEADER))) else None


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return files.sha256(file, SEAL.sub(UNSEALED.encode(), file.read(HEADER), 1)).encode()


def check_lists(record: Path, paths: Iterable[Path], contents: Iterable[bytes] = ()) -> None:
    """Lists cannot hold a hash of themselves, so a `record` beside them has those of ours."""
    known = {*(record.read_bytes().split() if record.is_file() else ()), *map(_hashed, contents)}
    for path in filter(os.path.lexists, paths):
        if not path.is_file() or _hashed(path.read_bytes()) not in known:
            raise ValueError(not_ours(path))


def write_lists(record: Path, lists: Mapping[Path, bytes]) -> None:
    check_lists(record, lists, lists.values())
    before = record.read_bytes().split() if record.is_file() else []
    files.write(record, b"\n".join(dict.fromkeys([*before, *map(_hashed, lists.values())])))
    for path, content in lists.items():
        files.write(path, content)


def _hashed(content: bytes) -> bytes:
    return files.sha256(BytesIO(content)).encode()


def check_nothing_is_lost(path: Path, draft: Path, may_be_older: bool) -> None:
    """A file in the draft's way may go only if it is a start of it, as after a power cut.

    If it may be from a release that left no hash, it may also be the same sound up to rounding.
    """
    if os.path.lexists(path) and not (
        path.is_file()
        and (_is_start_of(path, draft) or (may_be_older and _sounds_like(path, draft)))
    ):
        raise ValueError(not_ours(path))


def not_ours(path: Path) -> str:
    return f"{path} exists, and is not ours to replace; move it away or choose another OUT"


def _is_start_of(path: Path, draft: Path) -> bool:
    with path.open("rb") as old, draft.open("rb") as new:
        while (part := old.read(BLOCK)) and part == new.read(len(part)):
            pass
    return not part


def _sounds_like(path: Path, draft: Path) -> bool:
    if (shape := audio.shape(draft)) is None or audio.shape(path) != shape:
        return False
    with open_source(path) as old, open_source(draft) as new:
        error, peak = 0.0, 2**-15 / ROUNDING  # A 16-bit sample may be rounded the other way.
        for start in range(0, shape[1], BLOCK):
            before, now = (file.read(start, min(start + BLOCK, shape[1])) for file in (old, new))
            error, peak = max(error, float((before - now).abs().max())), max(peak, float(now.max()))
        is_bare = path.stat().st_size <= draft.stat().st_size  # no tags of the user's
        return is_bare and old.rate == new.rate and error <= ROUNDING * peak
