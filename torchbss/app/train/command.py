"""A run from its config: set up and resume."""

import logging
import shlex
import sys
import time
import warnings
from pathlib import Path
from typing import Any

import yaml
from hydra.utils import instantiate
from lightning import Callback, LightningModule, Trainer, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from ... import checkpoints
from ..._util.checks import check_count
from ...asr import SequenceRecogniser
from ...cues import Activity
from ...data import files
from ...pipeline.frontend import FrontEnd
from ...separators import SpeechExtractor
from ..cluster import plugins
from ..composition import explained
from ..config import Settings, differences, without_unused_block
from ..recogniser import recogniser_of
from .data import TrainingData
from .module import Training
from .prior import PriorTraining

CONFIG, LAST, BEST, RESULT = "config.yaml", "last.ckpt", "best.ckpt", "front_end.pt"
ELSEWHERE = "choose another --out"


def train(folder: Path, settings: Settings) -> None:
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    with warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore",
            ".*(many workers|logging interval|exists and is not empty|LeafSpec|in eval mode)",
        )
        try:
            _fit(folder, settings)
        except MisconfigurationException as error:
            raise ValueError(f"trainer: {error}") from error


def _fit(folder: Path, settings: Settings) -> None:
    began = time.perf_counter()
    seed_everything(settings.config["seed"], verbose=False)
    module, data = _modules(settings)
    config = settings.config | {"sha256": settings.digests(), "data_fingerprint": data.fingerprint}
    resuming, trainer = _is_resumed(folder, config), _trainer(folder, settings)
    if trainer.is_global_zero:
        files.write(folder / CONFIG, yaml.safe_dump(config, sort_keys=False).encode())
    if not resuming:
        trainer.validate(module, data, verbose=False)
    trainer.fit(module, data, ckpt_path=folder / LAST if resuming else None, weights_only=True)
    if trainer.is_global_zero:
        checkpoints.save(module.front_end, folder / RESULT)
        print(f"Trained to step {trainer.global_step} in {time.perf_counter() - began:.0f} s.")
        print(f"Use it: torchbss enhance IN OUT --checkpoint {shlex.quote(str(folder / RESULT))}")


def _modules(settings: Settings) -> tuple[Training, TrainingData]:
    config = settings.config
    rate = check_count(config["sample_rate"], "sample_rate", least=1000)
    if not isinstance(front := settings.make(rate), FrontEnd):
        raise ValueError("training needs a batch separator")
    if isinstance(settings.cue, Activity):
        raise ValueError("cue.segments is for one recording")
    recogniser, loss = recogniser_of(config, rate), config["loss"]
    with explained():
        optimizer = instantiate(config["optimizer"], _partial_=True, _convert_="all")
    schedule = {key: config[key] for key in ("warm_up", "recogniser_lr")}
    kind = PriorTraining if (recipe := config.get("recipe")) else Training
    if recipe and (recogniser is not None or not isinstance(front.separator, SpeechExtractor)):
        raise ValueError("a recipe trains separator=speech, and takes no recogniser")
    module = kind(front, optimizer, recogniser, settings.cue, **loss, **schedule)
    mics, with_text = config["cue"]["mics"], recogniser is not None
    data = TrainingData(config["data"], rate, config["seed"], mics, with_text, recipe)
    if loss["sdr"] and not data.has_references:
        raise ValueError("the SDR loss needs --references; with transcripts alone, use loss=asr")
    if recogniser is not None:
        _check_texts(recogniser, data)
    return module, data


def _check_texts(recogniser: SequenceRecogniser, data: TrainingData) -> None:
    """Now, so that an utterance that the recogniser cannot take does not stop a long run."""
    for source in data.sources:
        if source.text is None and not (data.has_references and recogniser.frozen):
            raise ValueError(
                f"{source.utterance.id} has no transcript, "
                "and only a frozen recogniser can make one, from a reference"
            )
        try:
            recogniser.check(source.text or "", data.longest(source))
        except ValueError as error:
            raise ValueError(f"{source.utterance.id}: {error}") from error


def _trainer(folder: Path, settings: Settings) -> Trainer:
    options, device = dict(settings.config["trainer"]), settings.device
    if device.index is not None:
        options["devices"] = [device.index]
    if (
        options["strategy"] == "auto"
        and options["devices"] != 1
        and settings.config.keys() & {"recogniser", "recipe"}
    ):
        # A recogniser may skip layers in training, and one microphone needs no filter.
        options["strategy"] = "ddp_find_unused_parameters_true"
    saving: dict[str, Any] = {"enable_version_counter": False, "save_on_train_epoch_end": True}
    callbacks = [
        Summary(),
        ModelCheckpoint(folder, Path(LAST).stem, **saving),
        ModelCheckpoint(folder, Path(BEST).stem, monitor="val_loss", **saving),
    ]
    ours: dict[str, Any] = {
        "accelerator": device.type,
        "default_root_dir": folder,
        "plugins": plugins(options["devices"], options["num_nodes"]),
        "reload_dataloaders_every_n_epochs": 1,
        "use_distributed_sampler": False,
        "num_sanity_val_steps": 0,
        "enable_model_summary": False,
        "enable_progress_bar": sys.stdout.isatty(),
    }
    with explained():
        logger = settings.config["logger"] and instantiate(
            settings.config["logger"], save_dir=str(folder)
        )
    try:
        return Trainer(callbacks=callbacks, logger=logger or False, **(ours | options))
    except TypeError as error:
        raise ValueError(f"trainer: {error}") from error


class Summary(Callback):
    """A line for each validation."""

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        units = {"val_sdr": "SDR {:.2f} dB", "val_ctc": "CTC {:.3f}"}
        units |= {"val_asr": "recogniser's loss {:.3f}", "val_wer": "WER {:.1f} %"}
        units |= {"val_spectra": "spectral error {:.2f} dB", "val_envelopes": "envelopes {:.3f}"}
        found = trainer.callback_metrics
        scores = ", ".join(text.format(found[key]) for key, text in units.items() if key in found)
        trainer.print(f"Step {trainer.global_step}, validation: {scores}", flush=True)


def _is_resumed(folder: Path, config: dict[str, Any]) -> bool:
    """The folder must hold no model, or a run that this one continues."""
    has_model = any((folder / name).exists() for name in (LAST, BEST, RESULT))
    if not has_model and not (folder / CONFIG).exists():
        return False
    try:
        old = _decisive(yaml.safe_load((folder / CONFIG).read_bytes()))
    except (OSError, yaml.YAMLError, KeyError, TypeError):
        raise ValueError(f"{folder} holds files that are not of a run; {ELSEWHERE}") from None
    if not has_model:
        return False
    if changes := differences(old, _decisive(config)):
        raise ValueError(f"{folder} holds a run in which {', '.join(changes[:3])}; {ELSEWHERE}")
    if not (folder / LAST).exists():
        raise ValueError(f"{folder} holds a model, but no {LAST} to go on from; {ELSEWHERE}")
    checkpoints.read(folder / LAST)
    return True


def _decisive(config: dict[str, Any]) -> dict[str, Any]:
    """Fingerprints stand for the paths."""
    free = dict.fromkeys(("trainer", "logger", "device", "checkpoint"))
    unseen = dict.fromkeys(("workers", "speech", "noise", "mixtures", "references"))
    loss = {"asr": 0.0} | config["loss"]  # Runs of 0.4.0 lack that weight.
    return without_unused_block(config) | free | {"loss": loss, "data": config["data"] | unseen}
