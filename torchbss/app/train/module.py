"""The front end with its losses."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor
from torch.nn.utils import get_total_norm
from torch.optim import Optimizer

from ... import checkpoints
from ..._util.checks import check_count, check_range
from ...asr import Recogniser, SequenceRecogniser, word_errors
from ...cues import Cue
from ...objectives import best_sdr
from ...pipeline.frontend import FrontEnd
from .examples import Batch


class Training(LightningModule):
    """Lowers `asr` times the recogniser's loss, less `sdr` times the SDR in dB.

    Args:
        optimizer: Makes one from groups of parameters.
        ctc: Stands for `asr`, but only with a CTC recogniser.
        taps: See `objectives.sdr`.
        warm_up: The share of the steps in which the rate rises. It then falls along a cosine.
        recogniser_lr: The rate for a recogniser that is not frozen.
    """

    has_own_loss = False

    def __init__(
        self,
        front_end: FrontEnd,
        optimizer: Callable[..., Optimizer],
        recogniser: SequenceRecogniser | None = None,
        cue: Cue | None = None,
        *,
        sdr: float = 1.0,
        asr: float = 0.0,
        ctc: float = 0.0,
        taps: int = 256,
        warm_up: float = 0.1,
        recogniser_lr: float = 1e-5,
    ) -> None:
        super().__init__()
        self.front_end, self.recogniser, self.cue = front_end, recogniser, cue
        self.make_optimizer, self.taps = optimizer, check_count(taps, "loss.taps", least=1)
        sdr, asr, ctc = (check_range(w, "a loss's weight", "[0, inf)") for w in (sdr, asr, ctc))
        self.sdr, self.asr = sdr, asr + ctc
        self.warm_up = check_range(warm_up, "warm_up", "[0, 1)")
        self.recogniser_lr = check_range(recogniser_lr, "recogniser_lr")
        self.strict_loading = False  # A frozen recogniser is not stored.
        self._errors = [0, 0]
        try:
            optimizer([torch.zeros(1, 1, requires_grad=True)])
        except TypeError as error:
            raise ValueError(f"optimizer: {error}; ~optimizer.NAME removes a setting") from error
        if not (sdr or self.asr or self.has_own_loss):
            raise ValueError("loss.sdr or loss.asr must be above zero")
        if self.asr and recogniser is None:
            raise ValueError("this loss needs a recogniser, such as recogniser=wav2vec2 or whisper")
        if ctc and not isinstance(recogniser, Recogniser):
            raise ValueError("loss.ctc is for CTC models; for this recogniser use loss=asr")
        if recogniser is not None and not recogniser.frozen and not self.asr:
            raise ValueError("a recogniser that is not frozen needs loss.asr")
        # With no iterations a prior is never called.
        unused = front_end.separator if not getattr(front_end.separator, "n_iter", 1) else None
        learners = {*self.parameters()} - {*(unused.parameters() if unused else ())}
        if not any(parameter.requires_grad for parameter in learners):
            raise ValueError(
                "there is nothing to learn: try prior=neural, separator.learn_steps=true, "
                "or prior=student_t prior.learn=true"
            )

    def training_step(self, batch: Batch) -> Tensor:
        scores = self._scores(batch, validating=False)
        self.log_dict(
            {f"train_{k}": v for k, v in scores.items()}, True, batch_size=len(batch.wave)
        )
        return scores["loss"]

    def validation_step(self, batch: Batch) -> None:
        scores = {f"val_{k}": v for k, v in self._scores(batch, validating=True).items()}
        self.log_dict(scores, batch_size=len(batch.wave), sync_dist=True)

    def on_validation_epoch_end(self) -> None:
        if self.recogniser is not None:
            totals = torch.tensor(self._errors, device=self.device)
            errors, words = self.trainer.strategy.reduce(totals, reduce_op="sum")
            self.log("val_wer", 100 * errors / words.clamp_min(1), sync_dist=True)
            self._errors = [0, 0]

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        """One batch with a gradient that is not finite must not spoil the weights."""
        grads = [parameter.grad for parameter in self.parameters() if parameter.grad is not None]
        if not get_total_norm(grads).isfinite():
            warnings.warn("a gradient was not finite, and was taken as zero", stacklevel=1)
            for grad in grads:
                grad.zero_()

    def configure_optimizers(self) -> Any:
        groups: list[dict[str, Any]] = [{"params": [*self.front_end.parameters()]}]
        if self.recogniser is not None and not self.recogniser.frozen:
            groups.append({"params": [*self.recogniser.parameters()], "lr": self.recogniser_lr})
        optimizer, steps = self.make_optimizer(groups), self.trainer.estimated_stepping_batches
        if not 0 <= steps < math.inf:
            raise ValueError(
                "the schedule needs an end: set trainer.max_epochs or +trainer.max_steps"
            )
        rising = max(self.warm_up * steps, 1)

        def share(step: int) -> float:
            return min((step + 1) / rising, 1) * math.cos(math.pi / 2 * min(step / steps, 1)) ** 2

        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, share)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint |= checkpoints.stored(self.front_end)
        if self.recogniser is not None and self.recogniser.frozen:
            for name in self.recogniser.state_dict(prefix="recogniser."):
                del checkpoint["state_dict"][name]

    def _scores(self, batch: Batch, validating: bool) -> dict[str, Tensor]:
        fit, scores = self.front_end.estimate(batch.wave, batch.lengths, self.cue), {}
        y = fit.output
        if batch.references is not None:  # as heard at the microphone that each item is scaled to
            items = torch.arange(len(y), device=y.device)
            batch = batch._replace(references=batch.references[items, :, fit.reference])
        if batch.references is not None and (self.sdr or validating):
            scores["sdr"] = best_sdr(y, batch.references, batch.lengths, self.taps).mean()
        name = "ctc" if isinstance(self.recogniser, Recogniser) else "asr"
        if self.recogniser is not None and (self.asr or validating):
            scores[name] = self._asr(self.recogniser, y, batch, validating)
        weights = {name: self.asr, "sdr": -self.sdr}
        return scores | {"loss": torch.stack([weights[k] * v for k, v in scores.items()]).sum()}

    def _asr(
        self, recogniser: SequenceRecogniser, y: Tensor, batch: Batch, validating: bool
    ) -> Tensor:
        """Of several outputs, the one that fits the text best."""
        texts, sources = self._texts(recogniser, batch), y.shape[1]
        each = [text for text in texts for _ in range(sources)]
        losses = recogniser.loss(y.flatten(0, 1), batch.lengths.repeat_interleave(sources), each)
        loss, best = losses.view(-1, sources).min(1)
        if validating:
            chosen = y[torch.arange(len(y), device=y.device), best]
            for heard, text in zip(
                recogniser.transcribe(chosen, batch.lengths), texts, strict=True
            ):
                errors, words = word_errors(heard, text, recogniser.normalise)
                self._errors = [self._errors[0] + errors, self._errors[1] + words]
        if not loss.all():
            warnings.warn("a transcript is too long for its audio, and was left out", stacklevel=1)
        return loss.sum() / loss.count_nonzero().clamp_min(1)

    def _texts(self, recogniser: SequenceRecogniser, batch: Batch) -> list[str]:
        """Where there is no transcript, what the recogniser hears in the talker alone."""
        if batch.references is None or None not in batch.texts:
            return [text or "" for text in batch.texts]
        heard = recogniser.transcribe(batch.references[:, 0], batch.lengths)
        return [own if text is None else text for text, own in zip(batch.texts, heard, strict=True)]
