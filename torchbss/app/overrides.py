"""From the words of a command line to overrides that Hydra takes."""

import os
from collections.abc import Mapping, Sequence

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import OverrideParseException

from .schema import FrontEnd

# A checkpoint takes the place of these groups, but single settings of these nodes may change.
GROUPS = "separator", "prior", "preconditioner", "rule", "dereverb"
CHANGEABLE = "separator", "front_end"
DECIDED = "the checkpoint decides {}; only single settings, such as separator.n_iter=, can change"


def parsed(overrides: Sequence[str]) -> list[Override]:
    return OverridesParser.create().parse_overrides(list(overrides))


def from_words(words: Sequence[str], sweeping: bool = False) -> list[Override]:
    """Text that Hydra's grammar has no room for, such as größe=3.pt, is quoted for it."""
    return [_from_word(word, sweeping) for word in words]


def _from_word(word: str, sweeping: bool) -> Override:
    key, _, value = word.partition("=")
    if key == "checkpoint" and os.path.isfile(value):  # It may look like a number or a sweep.
        word = f"{key}={literal(value)}"
    try:
        return parsed([word])[0]
    except OverrideParseException:
        if not value or value[0] in "[{'\"":  # That was meant as Hydra's grammar.
            raise
    if not (sweeping and "," in value):
        return parsed([f"{key}={_quoted(value)}"])[0]
    choices = from_words([f"{key}={choice}" for choice in value.split(",")])
    return parsed([f"{key}={','.join(c.get_value_element_as_str() for c in choices)}"])[0]


def from_paths(paths: Mapping[str, str | list[str]]) -> list[Override]:
    """For the settings that options such as --checkpoint give."""
    return parsed([f"{key}={literal(value)}" for key, value in paths.items()])


def literal(text: str | list[str]) -> str:
    """As a value that is neither a sweep nor an interpolation."""
    if isinstance(text, list):
        return f"[{','.join(map(literal, text))}]"
    *heads, last = text.split("${")
    doubled = (head + head[len(head.rstrip("\\")) :] for head in heads)  # its last backslashes
    return _quoted("\\${".join([*doubled, last]))


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def names_checkpoint(overrides: Sequence[Override]) -> bool:
    given = [override for override in overrides if override.key_or_group == "checkpoint"]
    return bool(given) and given[-1].value() is not None


def for_checkpoint(overrides: Sequence[Override]) -> list[str]:
    """The checkpoint has settings that no file of conf/ lists, so its changes are additions.

    Those go under `separator`, which has no schema, since `torchbss.load` takes both nodes as one.
    """
    found = []
    for override in overrides:
        line, (node, _, name) = str(override.input_line), override.key_or_group.partition(".")
        if node in CHANGEABLE and name and not override.is_delete():
            is_listed = node == "front_end" and name in FrontEnd.__annotations__
            line = line if is_listed else "++separator" + line.lstrip("+").removeprefix(node)
        elif node in (*GROUPS, *CHANGEABLE):
            raise ValueError(DECIDED.format(line))
        found.append(line)
    return found


def lines(overrides: Sequence[Override]) -> list[str]:
    return [str(override.input_line) for override in overrides]
