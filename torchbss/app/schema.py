"""The names and types of each command's settings, as structured configs. conf/ has their values."""

from dataclasses import dataclass
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf

# Neither becomes the other, since a corpus run is resumed only if its settings read the same.
Number = int | float


@dataclass(kw_only=True)
class FrontEnd:
    n_fft: int | None
    hop: int | None
    max_latency: Number | None
    postfilter: bool | None
    align: bool | None


@dataclass(kw_only=True)
class Cue:
    # `cues.chosen` checks these, which are nested lists of numbers.
    mics: Any
    towards: Any
    segments: Any


@dataclass(kw_only=True)
class Model:
    # The classes that these groups name check their own arguments.
    separator: dict[str, Any] | None = None
    prior: dict[str, Any] | None = None
    dereverb: dict[str, Any] | None = None
    checkpoint: str | None
    front_end: FrontEnd
    cue: Cue
    device: str


@dataclass(kw_only=True)
class Reading(Model):
    channels: Any  # `Engine` checks this list.
    max_samples: Number | None


@dataclass(kw_only=True)
class Output:
    rate: Number | None
    subtype: str | None


@dataclass(kw_only=True)
class Corpus:
    format: str
    context: Number
    allow_pipes: bool
    overwrite: bool
    shard: str | None
    devices: int
    nodes: int
    workers: int | None
    batch_seconds: Number | None


@dataclass(kw_only=True)
class Enhance(Reading):
    output: Output
    corpus: Corpus


@dataclass(kw_only=True)
class Meeting:
    talkers: int | None
    corpus: str | None


@dataclass(kw_only=True)
class Separate(Enhance):
    meeting: Meeting


@dataclass(kw_only=True)
class Evaluate(Reading):
    recogniser: dict[str, Any] | None = None
    talkers: int
    worst: int
    allow_pipes: bool


@dataclass(kw_only=True)
class Loss:
    sdr: float
    asr: float
    ctc: float
    taps: int


@dataclass(kw_only=True)
class Stage:
    rt60: Any
    snr: Any
    distance: Any
    azimuth: Any


@dataclass(kw_only=True)
class Data:
    """`TrainingData` checks the lists and the ranges."""

    speech: Any
    noise: Any
    mixtures: Any
    references: Any
    held_out: float
    allow_pipes: bool
    seconds: float
    batch_size: int
    workers: int
    scenes: int
    validation_scenes: int
    talkers: int
    noises: Any
    babble: Any
    speed: Any
    used_mics: Any
    stage: Stage


@dataclass(kw_only=True)
class Train(Model):
    recogniser: dict[str, Any] | None = None
    recipe: dict[str, Any] | None = None
    loss: Loss
    seed: int
    sample_rate: int
    data: Data
    optimizer: dict[str, Any]
    recogniser_lr: float
    warm_up: float
    logger: Any  # a class and its arguments, or false
    trainer: dict[str, Any]


SCHEMAS: dict[str, type] = {
    "enhance": Enhance,
    "evaluate": Evaluate,
    "live": Enhance,
    "pipe": Enhance,
    "separate": Separate,
    "train": Train,
}


def checked(config: DictConfig, name: str) -> dict[str, Any]:
    """The settings of conf/NAME.yaml's command, resolved. A group that was not chosen is absent."""
    given = [str(key) for key in config if key != "hydra"]
    typed = OmegaConf.structured(SCHEMAS[name])
    typed.merge_with(OmegaConf.masked_copy(config, given))
    plain = cast(dict, OmegaConf.to_container(typed, resolve=True, throw_on_missing=True))
    return {key: plain[key] for key in given}
