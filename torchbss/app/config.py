"""From Hydra overrides to objects, with mistakes explained in one line."""

import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from inspect import signature
from pathlib import Path
from typing import Any, NamedTuple

import torch
from hydra import compose, initialize_config_dir
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.utils import get_class, instantiate
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ..checks import check_range
from ..cues import Cue
from ..frontend import FrontEnd
from ..separators import OnlineSeparator, Separator
from ..streaming import StreamingFrontEnd
from . import cues

# Inside the package once installed, beside it in a checkout.
_PACKAGE = Path(__file__).resolve().parent.parent
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


# FIVE has none of these, so without `separator=` they choose OGIVE.
IMPLIED = re.compile(r"\+*(preconditioner|rule|separator\.(step_size|start_filter))=")


class Settings(NamedTuple):
    separator: Separator | OnlineSeparator
    options: dict[str, Any]  # of the front end
    cue: Cue | None
    device: torch.device
    max_samples: int

    def front_end(self, rate: int) -> FrontEnd | StreamingFrontEnd:
        kind: Any = StreamingFrontEnd if isinstance(self.separator, OnlineSeparator) else FrontEnd
        return kind(self.separator, rate, **self.options).to(self.device)


def load(
    overrides: Sequence[str],
    name: str = "enhance",
    mask: Path | None = None,
    steering: Path | None = None,
) -> Settings:
    """Compose conf/NAME.yaml with the overrides. A mistake in them is a ValueError."""
    if name == "enhance" and any(map(IMPLIED.match, overrides)):
        overrides = ["separator=ogive", *overrides]  # A later choice replaces this one.
    with _explained(), initialize_config_dir(str(CONF), version_base="1.3"):
        config = compose(name, list(overrides))
        _check_keys(
            config, {"separator", "prior", "dereverb", "front_end", "cue", "device", "max_samples"}
        )
        _check_keys(config.front_end, {"n_fft", "hop", "postfilter"})
        _check_keys(config.cue, cues.KEYS)
        _check_groups(config.separator)
        separator = instantiate(
            config.separator, **({"prior": config.prior} if "prior" in config else {})
        )
        options = {**config.front_end, "dereverb": instantiate(config.get("dereverb"))}
        options = {key: value for key, value in options.items() if value is not None}
        if isinstance(separator, OnlineSeparator) and options.keys() - {"n_fft", "hop"}:
            raise ValueError("dereverb= and front_end.postfilter= need a batch separator")
        return Settings(
            separator,
            options,
            cues.chosen(config.cue, mask, steering),
            _device(config.device),
            int(check_range(config.max_samples, "max_samples")),
        )


def _check_groups(separator: DictConfig) -> None:
    kind = get_class(separator._target_)
    for group in ("preconditioner", "rule"):
        if group in separator and group not in signature(kind).parameters:
            raise ValueError(f"{group}= does not apply to {kind.__name__}; see --help")


def _check_keys(config: Any, known: set[str]) -> None:
    if not isinstance(config, DictConfig):
        raise ValueError(f"expected the settings {', '.join(sorted(known))}, got {config!r}")
    if unknown := set(map(str, OmegaConf.to_container(config) or ())) - known:
        raise ValueError(f"there is no setting {', '.join(sorted(unknown))}")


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
def _explained() -> Iterator[None]:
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
        if key := re.match(r"Could not override '([^']*)'", line):
            group = key[1].partition(".")[0]
            chosen = group in ("prior", "separator", "dereverb")
            hint = f"does {group}= name one that has it?" if chosen else "see --help"
            line = f"there is no setting '{key[1]}'; {hint}"
        raise ValueError(line) from error
