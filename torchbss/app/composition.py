"""Hydra on conf/ and on a user's own folder, with its errors in one line. It needs no torch."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

from hydra import version
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import (
    ConfigAttributeError,
    ConfigKeyError,
    MissingMandatoryValue,
    OmegaConfBaseException,
)
from yaml import YAMLError

from . import overrides as grammar
from .schema import checked

# Inside the package once installed, beside it in a checkout.
_PACKAGE = Path(__file__).resolve().parent.parent
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
NO_SEPARATOR = "~separator"


class Composer:
    """For the command whose settings are in conf/NAME.yaml.

    `@hydra.main` would take over the command line, so this sets Hydra up as that does. A `folder`
    is searched after conf/, and a `primary` config takes the place of NAME.
    """

    def __init__(self, name: str, folder: Path | None = None, primary: str | None = None) -> None:
        self.name, self._is_ours, self.primary = name, primary is None, primary or f"_{name}"
        # NAME is wrapped, since no experiment can replace what a primary config overrides.
        ConfigStore.instance().store(f"_{name}", {"defaults": [name]})
        version.setbase("1.3")
        path = create_config_search_path(str(CONF))
        if folder is not None:
            _check_folder(folder, f"{self.primary.removesuffix('.yaml')}.yaml")
            url = f"file://{os.path.abspath(folder)}"
            path.prepend("command-line", url, SearchPathQuery("schema"))
        self.hydra = Hydra.create_main_hydra2(name, path)

    def __enter__(self) -> "Composer":
        return self

    def __exit__(self, *_: object) -> None:
        GlobalHydra.instance().clear()

    def compose(self, given: Sequence[Override], sweeping: bool = False) -> DictConfig:
        """With Hydra's own node. For a sweep, it holds only what all jobs share."""
        lines, varies = grammar.lines(given), any(o.is_sweep_override() for o in given)
        if grammar.names_checkpoint(given):
            lines = grammar.for_checkpoint(given)
            if self._is_ours and not varies:  # That spares `without_separator` its work.
                lines.insert(0, NO_SEPARATOR)
        # A config may ask for a sweep itself, so one is allowed until its mode is known.
        config = self.hydra.compose_config(self.primary, lines, RunMode.MULTIRUN)
        if sweeping or config.hydra.mode == RunMode.MULTIRUN:
            config.hydra.mode = RunMode.MULTIRUN
            return config
        if varies:  # Hydra refuses that, and says why.
            config = self.hydra.compose_config(self.primary, lines, RunMode.RUN)
        return without_separator(config)


def _check_folder(folder: Path, primary: str) -> None:
    if not folder.is_dir():
        raise ValueError(f"--config-dir must be a folder, got {folder}")
    theirs, ours = folder / primary, CONF / primary
    if theirs.exists() and ours.exists() and not theirs.samefile(ours):
        raise ValueError(f"torchbss's own {primary} would hide {theirs}; give that another name")


def overrides_of(config: DictConfig) -> list[str]:
    """Those that it was composed with."""
    each = cast(dict, OmegaConf.to_container(config.hydra.overrides))
    return [*each["hydra"], *each["task"]]


def without_separator(config: DictConfig) -> DictConfig:
    """With a checkpoint, the node `separator` must hold only what the user changes."""
    if config.get("checkpoint") is None or config.hydra.runtime.choices.get("separator") is None:
        return config
    lines = [NO_SEPARATOR, *grammar.for_checkpoint(grammar.parsed(overrides_of(config)))]
    loader = GlobalHydra.instance().config_loader()
    return loader.load_configuration(config.hydra.job.config_name, lines, RunMode.RUN)


def resolved(config: DictConfig, name: str) -> dict[str, Any]:
    """The settings of a plain run, outside any job of Hydra's."""
    HydraConfig.instance().cfg = cast(Any, config)  # for ${hydra:...}
    try:
        return checked(config, name)
    finally:
        HydraConfig.instance().cfg = None


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException, YAMLError, ImportError) as error:
        raise ValueError(_reason(error)) from error


def _reason(error: BaseException) -> str:
    if isinstance(error, OverrideParseException):
        return f"expected an override as key=value, got {error.override!r}"
    if isinstance(error, MissingConfigException):
        group, _, choice = str(error.missing_cfg_file).rpartition("/")
        if error.options:
            return f"{group} must be one of {', '.join(error.options)}, got {choice!r}"
        return f"there is no config {error.missing_cfg_file}; give its folder with --config-dir"
    if isinstance(error, OmegaConfBaseException):
        if isinstance(error, ConfigAttributeError | ConfigKeyError):
            return f"there is no setting {error.full_key}; {_hint(str(error.full_key))}"
        if isinstance(error, MissingMandatoryValue):
            return f"the setting {error.full_key} has no value"
        text = str(error).partition("\n")[0]
        return f"{error.full_key}: {text}" if error.full_key else text
    if isinstance(error.__cause__, OmegaConfBaseException):
        return _reason(error.__cause__)
    if isinstance(error.__cause__, ValueError | TypeError):  # of a class that a config names
        return str(error.__cause__).partition("\n")[0]
    return str(error)


def _hint(key: str) -> str:
    if key == "separator.n_src":
        return "add separator=auxiva, which has it"
    if (group := key.partition(".")[0]) in ("prior", "separator", "dereverb"):
        return f"does {group}= name one that has it?"
    return "--cfg job lists them"
