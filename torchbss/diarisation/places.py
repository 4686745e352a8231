"""The places from which someone speaks within a minute or so, and when they do."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.optimize import nnls
from torch import Tensor
from torch.nn.functional import avg_pool1d

from ..linalg import TINY, unit
from .crowds import two_ends
from .signatures import Steps, parts

SEGMENT = 8  # steps that are clustered as one. With fewer, vowels and fricatives would part.
LEAST_SEGMENTS = 2  # of a place
SPEECH, CLEAR = 0.004, 0.12  # the least weight of speech: as such, and beside the clearest speech
ALIKE = 0.5  # the cosine between the segments of a cluster
# A cluster is no new place if others make up these shares of its signature, or of its echoes.
KNOWN, KNOWN_ECHOES, MIXED = 0.7, 0.25, 0.8
SMOOTHING = 3  # steps
LEADING = 0.75  # the share of a step from which it is a talker's own
RIDGE = 0.03


Crowded = Callable[[Tensor], bool]  # whether several talk at once in the steps with these numbers


class Place(NamedTuple):
    signature: Tensor  # (entry,), with a norm that grows with the speech from there
    steps: Tensor  # those in which it is clearly heard, counted in the recording
    members: tuple[int, ...]  # the numbers of the places that it was merged from


def find_places(steps: Steps, is_crowded: Crowded) -> Tensor:
    """Their signatures, (place, entry), each with a norm of one."""
    found, is_speech = _clustered(steps, is_crowded), steps.speech > _least(steps.speech)
    if len(found) or is_speech.sum() < SMOOTHING:
        return found
    return unit(steps.signatures[is_speech].sum(0, keepdim=True))  # too little to tell apart


def _clustered(steps: Steps, is_crowded: Crowded) -> Tensor:
    alone, halves, least = [], [], _least(steps.speech)
    for own in _clusters(steps, least):
        total = unit(steps.signatures[own].sum(1)).sum(0)
        # Each segment's own noise is part of the norm, and no other cluster could explain that.
        steady = float((1 - len(own) / total.square().sum()) * len(own) / (len(own) - 1))
        # Noise and movement make a signature swing too, so the speech prior must agree.
        pair = two_ends(steps, own[steps.speech[own] > least])
        if pair is not None and is_crowded(own.flatten()):
            halves += [(half, steady) for half in pair]
        else:
            alone.append((unit(total), steady))
    if not alone + halves:
        return steps.signatures[:0]
    vectors, shares = zip(*alone, *halves, strict=True)
    found, kept = torch.stack(vectors), list[int]()
    whole, echoes = (v @ v.T for v in (found, unit(parts(found)[1])))
    for k, steady in enumerate(shares):
        is_known = _explained(whole, k, kept) > KNOWN * steady
        kept += [] if is_known or _explained(echoes, k, kept) > KNOWN_ECHOES else [k]
    for k in kept[::-1]:  # An overlap may have been taken before its talkers were.
        if _explained(whole, k, [n for n in kept if n != k]) > MIXED * shares[k]:
            kept.remove(k)
    return found[kept]


def _clusters(steps: Steps, least: float) -> list[Tensor]:
    """The numbers of each one's steps, (segment, step). The largest comes first."""
    numbers = torch.arange(len(steps.speech) // SEGMENT * SEGMENT).view(-1, SEGMENT)
    numbers = numbers[steps.speech[numbers].mean(1) > least]
    if len(numbers) < LEAST_SEGMENTS:
        return []
    segments = unit(steps.signatures[numbers].sum(1))
    pairs = torch.triu_indices(len(segments), len(segments), 1).unbind()
    tree = linkage((1 - segments @ segments.T)[pairs].clamp(0, 2).numpy(), "average")
    labels = torch.from_numpy(fcluster(tree, 1 - ALIKE, "distance"))
    found = (numbers[labels == label] for label in labels.unique())
    return sorted((own for own in found if len(own) >= LEAST_SEGMENTS), key=lambda own: -len(own))


def presence(steps: Steps, signatures: Tensor, owners: Tensor) -> Tensor:
    """How much each talker is heard, (talker, step). It is near one while they speak alone.

    Each step is fitted as a sum of the `signatures`. `owners`, (talker, place), says whose each is.
    """
    gram = signatures @ signatures.T + RIDGE * torch.eye(len(signatures))
    found = _smooth(owners @ torch.linalg.solve(gram, signatures @ steps.signatures.T)).clamp_min(0)
    total, is_speech = found.sum(0), _smooth(steps.speech[None])[0] > _least(steps.speech)
    if not is_speech.any():
        return 0 * found
    own = (found > LEADING * total) & is_speech
    usual = total[is_speech].median()
    each = [
        row[mask].median() if mask.sum() >= SEGMENT else usual
        for row, mask in zip(found, own, strict=True)
    ]
    return found / (torch.stack(each)[:, None] + TINY)


def _least(speech: Tensor) -> float:
    """The weight from which a step counts as speech."""
    return max(SPEECH, CLEAR * float(speech.quantile(0.9)))


def _smooth(values: Tensor) -> Tensor:
    return avg_pool1d(values, SMOOTHING, 1, SMOOTHING // 2) if values.shape[1] > 1 else values


def _explained(gram: Tensor, k: int, others: list[int]) -> float:
    """The share of unit vector k that a sum of the others, with no negative terms, makes up."""
    if not others:
        return 0.0
    L = torch.linalg.cholesky(gram[others][:, others].double() + 1e-4 * torch.eye(len(others)))
    target = torch.linalg.solve_triangular(L, gram[others, k, None].double(), upper=False)[:, 0]
    return float(target.square().sum()) - nnls(L.T.numpy(), target.numpy())[1] ** 2
