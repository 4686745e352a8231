"""From Hydra overrides to objects, with mistakes explained in one line."""

import hashlib
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, reduce
from inspect import signature
from pathlib import Path
from types import MappingProxyType
from typing import Any, cast

import torch
from hydra import compose, initialize_config_dir
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.utils import get_class, instantiate
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from .. import checkpoints
from .._util.checks import check_count
from ..cues import Cue
from ..pipeline import FrontEnd, StreamingFrontEnd
from ..pipeline.meeting import ANY_TURNS
from ..priors import Speech
from ..separators import Adaptive, OnlineSpeechExtractor, Separator, SpeechExtractor
from . import cues

# Inside the package once installed, beside it in a checkout.
_PACKAGE = Path(__file__).resolve().parent.parent
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


MODEL = re.compile(r"[+~]*(separator|prior|preconditioner|rule|dereverb|front_end)\b")
CHANGE = re.compile(r"\+*(?:separator|front_end)\.((?!prior=|rule=|dereverb=|separator=)\w+=.*)")
SIMPLE = re.compile(r"\w+(\.\w+)+=|(separator|prior|checkpoint|device)=")  # adds and removes no key
MOST_OVERLAP = 32
GROUPS = {"prior", "dereverb", "recogniser", "recipe"}  # absent unless chosen
OPEN = {"separator", "optimizer", "logger", "trainer"}  # Their classes check these keys.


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


def load(
    overrides: Sequence[str],
    name: str = "enhance",
    mask: Path | None = None,
    steering: Path | None = None,
    paths: Mapping[str, Any] = MappingProxyType({}),
) -> Settings:
    """Compose conf/NAME.yaml with the overrides. A mistake in them is a ValueError.

    `paths` are further settings, which need no quoting.
    """
    stored = paths.get("checkpoint") or any(o.startswith("checkpoint=") for o in overrides)
    changes = [override for override in overrides if stored and MODEL.match(override)]
    overrides = [override for override in overrides if override not in changes]
    if "loss=ctc" in overrides:
        overrides = ["recogniser=wav2vec2", *overrides]
    if any(override.startswith("recipe=") for override in overrides):
        overrides = ["separator=speech", "prior=speech", *overrides]
    with explained(), initialize_config_dir(str(CONF), version_base="1.3"):
        config = _plain(compose(name, overrides))
        if not all(map(SIMPLE.match, overrides)):
            _check_keys(config, _plain(compose(name)))
        for key, value in paths.items():
            *outer, last = key.split(".")
            reduce(dict.__getitem__, outer, config)[last] = value
        if config["checkpoint"] is None:
            make, separator = _configured(config)
        else:
            make, separator = _trained(config, changes)
        cue = cues.chosen(config["cue"], mask, steering, simulating=name == "train")
    sources = [Path(str(path)) for path in (config["checkpoint"], mask, steering) if path]
    return Settings(config, make, separator, cue, _device(config["device"]), sources)


def differences(old: Any, new: Any, name: str = "") -> list[str]:
    """What each setting was, of those that have changed."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return [f"{name[1:]} was {old}"] * (old != new)
    return [
        d for key in new | old for d in differences(old.get(key), new.get(key), f"{name}.{key}")
    ]


def _plain(config: DictConfig) -> dict[str, Any]:
    return cast(dict, OmegaConf.to_container(config, resolve=True, throw_on_missing=True))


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


def _trained(config: dict[str, Any], changes: list[str]) -> tuple[Callable, Separator]:
    """The checkpoint's description takes the place of the groups in the config."""
    matches = [CHANGE.fullmatch(change) for change in changes]
    if None in matches:
        raise ValueError(
            f"the checkpoint decides {changes[matches.index(None)]}; "
            "only single settings, such as separator.n_iter=, can change"
        )
    changed = _plain(OmegaConf.from_dotlist([match[1] for match in matches if match]))
    content = {checkpoints.KEY: checkpoints.read(Path(str(config["checkpoint"])))[checkpoints.KEY]}
    for group in ("separator", "prior", "dereverb"):
        config.pop(group, None)
    config["front_end"] = changed
    make = partial(checkpoints.restored, content, **changed)
    return make, make().separator


def _check_groups(config: dict[str, Any]) -> None:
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


def _check_keys(config: Any, known: dict[str, Any], prefix: str = "") -> None:
    if not isinstance(config, dict) or known.keys() - config.keys() - GROUPS:
        raise ValueError(f"expected the settings {', '.join(prefix + key for key in known)}")
    for key in config.keys() - GROUPS - OPEN:
        if key not in known:
            raise ValueError(f"there is no setting {prefix}{key}")
        if isinstance(known[key], dict):
            _check_keys(config[key], known[key], f"{prefix}{key}.")


def _device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.ones(1, device=str(name)).item()
    except Exception as error:  # torch has a different kind of error for each way this fails
        raise ValueError(f"device={name} is not available here; try auto or cpu") from error
    return torch.device(name)


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except MissingConfigException as error:
        group, _, choice = str(error.missing_cfg_file).rpartition("/")
        options = ", ".join(error.options or ())
        raise ValueError(f"{group} must be one of {options}, got {choice!r}") from error
    except OverrideParseException as error:
        raise ValueError(f"expected an override as key=value, got {error.override!r}") from error
    except (HydraException, OmegaConfBaseException) as error:
        cause = error.__cause__
        reason = cause if isinstance(cause, ValueError | TypeError) else error
        line = str(reason).splitlines()[0]
        if line.startswith("Ambiguous value"):
            line += ": write a list as [a,b], or sweep with `torchbss train --multirun`"
        if key := re.match(r"Could not override '([^']*)'", line):
            group = key[1].partition(".")[0]
            chosen = group in ("prior", "separator", "dereverb")
            hint = f"does {group}= name one that has it?" if chosen else "see --help"
            hint = "add separator=auxiva, which has it" if key[1] == "separator.n_src" else hint
            line = f"there is no setting '{key[1]}'; {hint}"
        raise ValueError(line) from error
