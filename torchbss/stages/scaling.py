"""Giving filters of any scale the scale of the reference microphone."""

from torch import Tensor

from .._util.checks import check_filters
from ..functional import Filters, projection_back
from ..functional.solves import reference_gains
from ..ops import fused
from ..ops.matrices import product
from .base import Stage
from .mixture import Mixture


class ProjectionBack(Stage):
    """`functional.projection_back` as a stage, from filters on the microphones to scaled ones."""

    def forward(self, W: Tensor | Filters, mixture: Mixture) -> Tensor | Filters:
        if isinstance(W, Filters):
            return projection_back(W, mixture.X, mixture.lengths, mixture.reference)
        W = check_filters(W, *mixture.colour.shape[:3])
        return _scaled(W, mixture.colour, mixture.images())


@fused(W="freq source mic", colour="freq mic mic", images="freq source mic")
def _scaled(W: Tensor, colour: Tensor, images: Tensor) -> Tensor:
    rows = product(W, colour)  # Their data's covariance is I, so no pass over it is needed.
    return W * reference_gains(rows, rows, images)
