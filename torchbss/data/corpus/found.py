"""The lists that tell of the turns which `separate` has found."""

from collections.abc import Sequence

from .base import Spoken, listable
from .kaldi import segmented

KINDS = "kaldi", "lhotse"


def lists_of(turns: Sequence[Spoken], rttm: str, folder: str, kind: str | None) -> dict[str, bytes]:
    """By relative path: an RTTM file, and in a `folder` a corpus of any `kind` given."""
    lines = (
        f"SPEAKER {listable(turn.recording)} 1 {turn.start:.3f} {turn.end - turn.start:.3f} "
        f"<NA> <NA> source{turn.talker} <NA> <NA>\n"
        for turn in turns
    )
    corpus = segmented(turns) if kind == "kaldi" else {}
    if kind == "lhotse":
        try:
            from .lhotse import cuts_of
        except ImportError as error:
            raise ValueError(
                f"a Lhotse corpus needs the extra torchbss[lhotse]: {error}"
            ) from error
        corpus = cuts_of(turns)
    lists = {f"{folder}/{name}": content for name, content in corpus.items()}
    return {rttm: "".join(lines).encode(errors="surrogateescape"), **lists}
