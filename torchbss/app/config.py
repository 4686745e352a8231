"""From a command's settings to its objects."""

import hashlib
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Any

import torch
from hydra.utils import get_class, instantiate

from .. import checkpoints
from .._util.checks import check_count
from ..cues import Cue
from ..pipeline import FrontEnd, StreamingFrontEnd
from ..pipeline.meeting import ANY_TURNS
from ..priors import Speech
from ..separators import Adaptive, OnlineSpeechExtractor, Separator, SpeechExtractor
from . import cues
from .composition import Composer, explained, resolved
from .overrides import DECIDED, GROUPS, from_words

MOST_OVERLAP = 32


@dataclass
class Settings:
    config: dict[str, Any]  # resolved
    make: Callable[[int], FrontEnd | StreamingFrontEnd]  # from a sample rate
    separator: Separator | Adaptive
    cue: Cue | None
    device: torch.device
    sources: list[Path]  # the files that these were read from

    def front_end(self, rate: int) -> FrontEnd | StreamingFrontEnd:
        front = self.make(rate)
        if front.stft.n_fft > MOST_OVERLAP * front.stft.hop:  # The spectra grow with this ratio.
            raise ValueError(f"front_end.hop must be at least n_fft / {MOST_OVERLAP}")
        return front.to(self.device).eval()

    @property
    def takes_turns(self) -> bool:
        """Whether its separator gives each talker of a meeting an output."""
        return isinstance(self.separator, Separator) and self.separator.takes_turns(ANY_TURNS)

    def digests(self) -> list[str]:
        return [hashlib.sha256(path.read_bytes()).hexdigest() for path in self.sources]


def load(overrides: Sequence[str], name: str = "enhance") -> Settings:
    """Compose conf/NAME.yaml with the overrides. A mistake in them is a ValueError."""
    with explained(), Composer(name) as composer:
        config = resolved(composer.compose(from_words(overrides)), name)
    return built(config, simulating=name == "train")


def built(
    config: dict[str, Any],
    mask: Path | None = None,
    steering: Path | None = None,
    simulating: bool = False,
) -> Settings:
    with explained():
        make, separator = (_configured if config["checkpoint"] is None else _trained)(config)
    cue = cues.chosen(config["cue"], mask, steering, simulating)
    sources = [Path(path) for path in (config["checkpoint"], mask, steering) if path]
    return Settings(config, make, separator, cue, _device(config["device"]), sources)


def differences(old: Any, new: Any, name: str = "") -> list[str]:
    """What each setting was, of those that have changed."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return [f"{name[1:]} was {old}"] * (old != new)
    return [
        d for key in new | old for d in differences(old.get(key), new.get(key), f"{name}.{key}")
    ]


def without_unused_block(config: dict[str, Any]) -> dict[str, Any]:
    """The settings as format 1 stored them, which had no `separator.block`."""
    if (separator := config.get("separator") or {}).get("block", 0) is not None:
        return config
    separator = {key: value for key, value in separator.items() if key != "block"}
    if "background" in separator:  # Without a block, its default is the only one of format 1.
        separator["background"] = separator["background"] or "varying"
    return config | {"separator": separator}


def _configured(config: dict[str, Any]) -> tuple[Callable, Separator | Adaptive]:
    _check_groups(config)
    torch.manual_seed(check_count(config.get("seed", 0), "seed"))
    prior = {"prior": config["prior"]} if "prior" in config else {}
    separator = instantiate(config["separator"], **prior)
    options = {**config["front_end"], "dereverb": instantiate(config.get("dereverb"))}
    options = {key: value for key, value in options.items() if value is not None}
    if not isinstance(separator, Adaptive):
        if "max_latency" in options:
            raise ValueError("front_end.max_latency= needs a separator such as online_speech")
        return partial(FrontEnd, separator, **options), separator
    if options.keys() - {"n_fft", "hop", "max_latency"}:
        raise ValueError(
            "dereverb=, front_end.postfilter= and front_end.align= need a batch separator; "
            "separator=online_speech dereverberates and post-filters by itself"
        )
    return partial(StreamingFrontEnd, separator, **options), separator


def _trained(config: dict[str, Any]) -> tuple[Callable, Separator]:
    """The checkpoint's description takes the place of the groups in the config."""
    changed = {key: value for key, value in config["front_end"].items() if value is not None}
    changed |= config.get("separator") or {}
    if fixed := changed.keys() & {"_target_", *GROUPS}:
        raise ValueError(DECIDED.format(f"separator.{min(fixed)}"))
    content = {checkpoints.KEY: checkpoints.read(Path(config["checkpoint"]))[checkpoints.KEY]}
    for group in GROUPS:
        config.pop(group, None)
    config["front_end"] = changed
    make = partial(checkpoints.restored, content, **changed)
    return make, make().separator


def _check_groups(config: dict[str, Any]) -> None:
    for group in ("separator", *config.keys() & {"prior", "dereverb"}):
        if "_target_" not in (config.get(group) or {}):
            raise ValueError(f"choose a {group} with {group}=, before its single settings")
    kind, chosen = get_class(config["separator"]["_target_"]), {*config, *config["separator"]}
    for group, hint in {
        "preconditioner": "ogive",
        "rule": "ogive or ngiva",
        "prior": "five",
    }.items():
        if group in chosen and group not in signature(kind).parameters:
            raise ValueError(f"{group}= does not apply to {kind.__name__}; try separator={hint}")
    prior = get_class(config["prior"]["_target_"]) if "prior" in config else Speech
    if kind is OnlineSpeechExtractor and not config.get("prior", {"causal": True}).get("causal"):
        raise ValueError("separator=online_speech takes only prior=speech prior.causal=true")
    if kind is SpeechExtractor and not issubclass(prior, Speech):
        raise ValueError("separator=speech takes only prior=speech; try separator=five")


def _device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.ones(1, device=name).item()
    except Exception as error:  # torch has a different kind of error for each way this fails
        raise ValueError(f"device={name} is not available here; try auto or cpu") from error
    return torch.device(name)
