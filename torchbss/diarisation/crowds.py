"""Two talkers who never speak alone, and so pass for one place.

From step to step, a lone talker's signature changes only in how much each band holds. With two, it
swings between theirs in all bands at once, and the first principal component shows that.
"""

import torch
from torch import Tensor

from ..linalg import TINY, unit
from .signatures import Steps, parts

LEAST_STEPS = 5  # that each of the two leads in
UNLIKE = 0.65  # the cosine between their directions, band by band


def two_ends(steps: Steps, own: Tensor) -> Tensor | None:
    """The two signatures that the steps with these numbers swing between, if they are unlike."""
    if len(own) < 2 * LEAST_STEPS:
        return None
    signatures = steps.signatures[own]
    directions = parts(signatures)[0].unflatten(1, (steps.bands, -1))
    usual = unit(directions.sum(0))
    rest = (directions - (directions * usual).sum(2, keepdim=True) * usual).flatten(1)
    rest = rest * steps.speech[own, None].rsqrt()
    swing = torch.linalg.eigh(rest @ rest.T).eigenvectors[:, -1]
    sides = torch.stack([swing, -swing]).clamp_min(0)
    pair = unit(sides @ signatures)
    a, b = parts(pair)[0].unflatten(1, (steps.bands, -1))
    is_unlike = (a * b).sum() < UNLIKE * (a.norm(dim=1) * b.norm(dim=1)).sum()
    if not is_unlike or (sides > 0).sum(1).min() < LEAST_STEPS:
        return None
    # Each still holds some of the other. Two places have unrelated echoes, which tells how much.
    alike = torch.dot(*unit(parts(pair)[1])).clamp(0, UNLIKE)
    return unit(pair - (1 - (1 - alike**2).sqrt()) / (alike + TINY) * pair.flip(0))
