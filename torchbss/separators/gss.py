"""Guided source separation."""

from torch import Tensor

from .._util.checks import MAX_ITERATIONS, check_count
from ..cues import Activity, Cue
from ..functional.dereverberation import predict
from ..stages import Mixture
from ..stages.base import Choice
from ..stages.dereverb import MOST_LAGS
from .beamformers import MVDR
from .turns import TurnByTurn

MOST_WEIGHTS = 80  # of the prediction: taps times microphones
WPE_ITERATIONS, WPE_FLOOR = 3, 1e-4  # as in `functional.wpe`
TOLERANCE = 0.1  # the relative error from which it would be worth redoing a bin in double precision


class GSS(TurnByTurn, MVDR):
    """WPE, masks from `functional.cacgmm`, and MVDR for each turn (Boeddeker and others, 2018).

    Its cue is a `cues.Activity`, and it has an output for each talker of that. It has no learned
    weights, so it also serves for sounds other than speech.

    Args:
        em_iterations: Of the mixture model, which is fitted once for all turns.
        taps, delay: Of WPE. With no taps it is left out, and many microphones get fewer.

    `MVDR` describes the other arguments.
    """

    em_stride, knows_speech = 2, False

    def __init__(
        self,
        em_iterations: int = 10,
        *,
        taps: int = 10,
        delay: int = 2,
        loading: float = 1e-7,
        reference: int | None = None,
        screen: Choice = True,
    ) -> None:
        super().__init__(loading=loading, reference=reference, screen=screen)
        self.em_iterations = check_count(em_iterations, "em_iterations", 1, MAX_ITERATIONS)
        self.taps = check_count(taps, "taps", 0, MOST_LAGS)
        self.delay = check_count(delay, "delay", 1, MOST_LAGS)

    def takes_turns(self, cue: Cue | None) -> bool:
        return isinstance(cue, Activity)

    def dereverberated(self, X: Tensor, lengths: Tensor) -> Tensor:
        taps = min(self.taps, MOST_WEIGHTS // X.shape[2])
        if not taps:
            return X
        settings = taps, self.delay, WPE_ITERATIONS, WPE_FLOOR
        return predict(X, lengths, None, *settings, keep=False, tolerance=TOLERANCE)[0]

    def filters(self, mixture: Mixture, *settings: Tensor) -> Tensor:
        if mixture.aim.presence is None:
            raise ValueError("GSS needs speaker turns: a cues.Activity, cue.segments or --rttm")
        return super().filters(mixture, *settings)
