"""Giving filters of any scale the scale of the reference microphone."""

from torch import Tensor

from ..functional import Filters, projection_back
from ..functional.solves import reference_gains
from .base import Stage
from .mixture import Mixture


class ProjectionBack(Stage):
    """`functional.projection_back` as a stage, from filters on the microphones to scaled ones."""

    def forward(self, W: Tensor | Filters, mixture: Mixture) -> Tensor | Filters:
        if isinstance(W, Filters):
            return projection_back(W, mixture.X, mixture.lengths, mixture.reference)
        rows = mixture.white(W)  # Their data's covariance is I, so no pass over it is needed.
        return W * reference_gains(rows, rows, mixture.images())
