"""A front end with the axes and lengths of SpeechBrain, which it does not import."""

from torch import Tensor, nn

from .._util.checks import check_signal, require
from ..pipeline import FrontEnd


class Beamformer(nn.Module):
    """In the place of `DelaySum_Beamformer`: (batch, sample, mic) to (batch, sample, source)."""

    def __init__(self, front: FrontEnd) -> None:
        super().__init__()
        if not isinstance(front, nn.Module):
            raise TypeError(f"front must be a module such as FrontEnd(), got {front!r}")
        self.front = front

    def forward(self, wavs: Tensor, wav_lens: Tensor | None = None) -> Tensor:
        """`wav_lens` is each item's length as a share of the longest, (batch,)."""
        check_signal(wavs, "wavs", ("batch", "sample", "mic"), complex_=False, may_be_empty=False)
        lengths = None
        if wav_lens is not None:
            require((wav_lens >= 0) & (wav_lens <= 1), "wav_lens must be relative, from 0 to 1")
            lengths = (wav_lens.float() * wavs.shape[1]).round().long().clamp_max(wavs.shape[1])
        return self.front(wavs.mT, lengths).mT
