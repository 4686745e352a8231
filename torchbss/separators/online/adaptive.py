"""What a stream asks of its separator."""

from typing import Any, ClassVar

from torch import Tensor

from ..._util.checks import check_reference, check_spectra
from ..._util.eager import eager
from ...cues import Cue, steering_of
from ...linalg import abs2, dot, precise, unit
from ...stages.base import Stage
from ...stages.stft import frame_length

# A filter must outlast most of the room's response to tell talkers apart.
FRAME_SECONDS, LEAST_FRAME = 0.128, 2048
SAME_TALKER = 0.8  # the least mean squared cosine between two cues for one talker


class Adaptive(Stage):
    """A separator whose filters change from frame to frame, with its state outside it."""

    reference: int
    n_src: int | None
    least_lead: ClassVar[float | None] = None  # the `lead` under which it does no better, if any
    takes_activity: ClassVar[bool] = False

    def frame_length(self, sample_rate: float) -> int:
        return max(frame_length(FRAME_SECONDS, sample_rate), LEAST_FRAME)

    def lags(self, mics: int) -> int:
        """The number of frames that a filter reaches over."""
        return 1

    def initial(self, mics: int, sources: int) -> tuple[tuple[float, ...], ...]:
        """How the microphones are mixed before the first frame: the first output gets them all."""
        return tuple(
            tuple(float(not k and m == self.reference) for m in range(mics)) for k in range(sources)
        )

    @eager
    def forward(
        self,
        X: Tensor,
        state: Any = None,
        cue: Cue | None = None,
        *,
        sample_rate: float | None = None,
    ) -> tuple[Tensor, Any]:
        """Separate the next frames: (batch, freq, mic, frame) to (batch, freq, source, frame).

        Args:
            state: That of the last call, or None to start.
            cue: The talker to put first, as a direction or as a steering vector that broadcasts to
                (batch, freq, mic). It holds until the next one; a vector of zeros withdraws it.
            sample_rate: In Hz, for a direction. X must then be one-sided.
        """
        return self.advance(X, state, cue, sample_rate, None)

    def advance(
        self, X: Tensor, state: Any, cue: Cue | None, sample_rate: float | None, lead: float | None
    ) -> tuple[Tensor, Any]:
        """`forward`; or given a `lead`, the filters for what is so many frames after each frame.

        Those are (batch, frame, source, lag, mic, freq).
        """
        X = check_spectra(X, may_be_empty=True)
        check_reference(self.reference, X.shape[2])
        return self._advance(X, state, cue, sample_rate, lead)

    def _advance(
        self, X: Tensor, state: Any, cue: Cue | None, sample_rate: float | None, lead: float | None
    ) -> tuple[Tensor, Any]:
        raise NotImplementedError


def steering_for(cue: Cue, X: Tensor, sample_rate: float | None) -> Tensor:
    """Unit vectors, (batch, freq, mic)."""
    vectors = steering_of(cue, X, sample_rate)
    if vectors.shape[3] > 1:
        raise ValueError("a stream takes a cue for one talker")
    return unit(precise(vectors[..., 0])).to(X.dtype)


def has_turned(old: Tensor, new: Tensor) -> Tensor:
    """Whether the new steering vectors name another talker, (batch,)."""
    return abs2(dot(new, old)).sum((1, 2)) < SAME_TALKER * abs2(new).sum((1, 2))
