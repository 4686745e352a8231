"""Storing a front end as plain data, so that loading it runs no code from the file."""

import os
import pickle
from copy import deepcopy
from inspect import signature
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from . import priors, rules, stages
from ._util.learned import Learned
from .data.files import replacing
from .pipeline.frontend import FrontEnd
from .separators import FIVE, GEV, GSS, MVDR, NGIVA, OGIVE, AuxIVA, Passthrough, SpeechExtractor

FORMAT = 1
KEY = "torchbss"  # Other entries of a file, such as Lightning's, are left alone.

# All that a file may ask for. Their names and arguments are part of the format.
KINDS: dict[str, type] = {
    kind.__name__: kind
    for kind in (
        *(FrontEnd, FIVE, OGIVE, NGIVA, AuxIVA, MVDR, GEV, Passthrough, Learned),
        *(SpeechExtractor, GSS, priors.Speech, stages.SpeechPostFilter),
        *(stages.WPE, stages.FaultDetector, stages.ProjectionBack),
        *(stages.RemoveOffset, stages.WienerPostFilter),
        *(priors.Gauss, priors.Laplace, priors.StudentT),
        *(priors.Smoothed, priors.LowRank, priors.Neural),
        *(rules.Gradient, rules.AdaGrad, rules.NaturalGradient, rules.ScaledNaturalGradient),
    )
}

File = str | os.PathLike


def save(front: FrontEnd, file: File) -> None:
    """Write a front end's settings and weights. A file appears whole or not at all."""
    with replacing(Path(file)) as opened:
        torch.save(stored(front), opened)


def load(file: File, sample_rate: float | None = None, **changes: Any) -> FrontEnd:
    """The front end in a file from `save` or from `torchbss train`, on the CPU.

    Args:
        sample_rate: That of your audio, if it differs from training. Frames keep their duration.
        changes: Replace arguments of the front end or its separator, as in `n_iter=8`. A class of
            your own is not stored, only its weights: give an instance, as in `prior=Mine()`.
    """
    return restored(read(file), sample_rate, **changes)


def stored(front: FrontEnd) -> dict[str, Any]:
    if type(front) is not FrontEnd:
        raise TypeError(f"expected a FrontEnd, got {type(front).__name__}")
    weights = {name: value.detach().cpu() for name, value in front.state_dict().items()}
    return {KEY: {"format": FORMAT, "front_end": _describe(front), "weights": weights}}


def read(file: File) -> dict[str, Any]:
    """All that is in a checkpoint."""
    try:
        content = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ValueError(f"{file} is not a checkpoint, or holds more than data") from error
    except (FileNotFoundError, IsADirectoryError, PermissionError):
        raise
    except Exception as error:  # Each kind of damage has its own.
        raise ValueError(f"{file} is damaged, or is not a checkpoint") from error
    if not isinstance(content, dict) or not isinstance(content.get(KEY), dict):
        raise ValueError(f"{file} is not from torchbss.save or `torchbss train`")
    if (version := content[KEY].get("format")) != FORMAT:
        raise ValueError(
            f"{file} has format {version}, but this torchbss reads {FORMAT}; upgrade it"
        )
    return content


def restored(content: dict[str, Any], sample_rate: float | None = None, **changes: Any) -> FrontEnd:
    """`load`, from the result of `read`."""
    outer = {"scaling": None, "remove_offset": True, "align": True} | content[KEY]["front_end"]
    inner = outer["separator"] = dict(outer["separator"])
    if sample_rate is not None and (ratio := sample_rate / outer["sample_rate"]) != 1:
        n_fft = max(4 * round(outer["n_fft"] * ratio / 4), 4)
        hop = max(n_fft * outer["hop"] // outer["n_fft"], 1)
        outer |= {"sample_rate": sample_rate, "n_fft": n_fft, "hop": hop}
    for name, value in changes.items():
        if name == "kind" or name not in outer | inner:
            raise ValueError(f"the checkpoint's front end and separator have no setting {name}")
        (outer if name in outer else inner)[name] = value
    front = _build(outer, "front_end")
    try:
        front.load_state_dict(content[KEY]["weights"])
    except RuntimeError as error:
        raise ValueError(f"the checkpoint's weights do not fit: {error}") from error
    return front


def _describe(value: Any) -> Any:
    if isinstance(value, Tensor):
        return (
            nn.Parameter(value.detach().cpu()) if isinstance(value, nn.Parameter) else value.cpu()
        )
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)  # not NumPy's
    kind = type(value)
    if kind not in KINDS.values():
        return {"kind": f"{kind.__module__}.{kind.__qualname__}"}
    if kind is Learned:
        return {"kind": "Learned", "start": value().detach().cpu()}
    # An argument that is not kept, such as `learn`, has already shaped another that is.
    names = (name for name in signature(kind).parameters if hasattr(value, name))
    arguments = {name: _describe(getattr(value, name)) for name in names}
    return {"kind": kind.__name__, **arguments, **(vars(value.stft) if kind is FrontEnd else {})}


def _build(value: Any, role: str) -> Any:
    if not isinstance(value, dict):
        return deepcopy(value) if isinstance(value, Tensor) else value
    if value["kind"] not in KINDS:
        raise ValueError(
            f"the checkpoint's {role} is a {value['kind']}, which is not part of torchbss: "
            f"pass an instance to torchbss.load as {role}="
        )
    arguments = {name: _build(part, name) for name, part in value.items() if name != "kind"}
    return KINDS[value["kind"]](**arguments)
