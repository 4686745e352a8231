"""Transcripts as words, and their errors."""

import re
from collections.abc import Callable

import jiwer
from whisper_normalizer.basic import BasicTextNormalizer

NOT_SPOKEN = re.compile(r"<[^<>\s]*>|\[[^\[\]]*\]")  # such as <unk> and [noise]

_BASIC = BasicTextNormalizer(preserve_marks=True)
# It would split words at an apostrophe, which U+02BC is a letter for, and drop what is in brackets.
_SHIELDED = str.maketrans("'’()[]<>", "\u02bc\u02bc      ")


def normalise(text: str) -> str:
    """Without case, punctuation and tags, which a recogniser is not scored on. For any language."""
    plain = _BASIC(NOT_SPOKEN.sub(" ", text).casefold().translate(_SHIELDED))
    return " ".join(filter(None, (w.strip("'") for w in plain.replace("\u02bc", "'").split())))


def word_errors(
    heard: str, said: str, normalise: Callable[[str], str] = normalise
) -> tuple[int, int]:
    """The substitutions, insertions and deletions, and the number of words that were said."""
    found = jiwer.process_words(normalise(said), normalise(heard))
    missed = found.substitutions + found.deletions
    return missed + found.insertions, missed + found.hits
