"""The scores of one case, for each method."""

import warnings
from typing import Any, NamedTuple

import fast_bss_eval
import torch
from pystoi import stoi
from torch import Tensor

from ...asr import SequenceRecogniser, word_errors
from ...baselines import delay_and_sum
from ...cues import Direction
from ...data.resampling import resample
from ...metrics import snr_improvement
from ...objectives import best_pairs
from ...pipeline.frontend import FrontEnd
from ...separators import Passthrough, Status
from ...stages.stft import STFT
from ..engine import Engine, check
from ..notes import flag_names
from .cases import Case

RECOGNISER_RATE = 16000
TAPS, CLAMP = 512, 60
TOO_SHORT = 1e-5  # what pystoi then returns
NO_NOISE = 1e-8  # of the mixture's power: what is left is rounding

Scores = dict[str, Any]


class Estimate(NamedTuple):
    """What a method makes of a case."""

    sources: Tensor  # (source, sample)
    reference: int
    demix: Tensor | None = None  # (1, freq, source, mic)
    stft: STFT | None = None


@torch.inference_mode()
def score(case: Case, engine: Engine, recogniser: SequenceRecogniser | None) -> dict[str, Scores]:
    """By method."""
    cue = engine.settings.cue if case.reader is None else engine.cue([case.reader])
    ours, status = _front_end(case, engine, cue)
    if case.images is None and (case.text is None or recogniser is None):
        raise ValueError("it has no reference, and no transcript with a recogniser")
    direction, mic = cue if isinstance(cue, Direction) else None, ours.reference
    summed, demix, stft = delay_and_sum(case.wave[None], case.rate, direction, mic)
    methods = {
        "microphone": Estimate(case.wave[mic, None], mic),
        "delay_and_sum": Estimate(summed[0], mic, demix, stft),
        "front_end" if case.outputs is None else "outputs": ours,
    }
    found = {}
    for name, estimate in methods.items():
        found[name], first = _ratios(case, estimate) if case.images is not None else ({}, None)
        if case.text is not None and recogniser is not None:
            sources = estimate.sources if first is None else estimate.sources[first, None]
            waves = resample(sources, case.rate, RECOGNISER_RATE).to(engine.settings.device)
            heard = recogniser.transcribe(waves)
            tries = [(word_errors(text, case.text, recogniser.normalise), text) for text in heard]
            (errors, words), text = min(tries)
            found[name] |= {"errors": errors, "words": words, "heard": text}
    if "sdr" in found["microphone"]:
        found["microphone"]["snr_improvement"] = 0.0
    found[name]["flags"] = flag_names(status)
    return found


def _front_end(case: Case, engine: Engine, cue: Any) -> tuple[Estimate, Status]:
    front = engine.front_end(case.reader) if case.reader else engine.settings.front_end(case.rate)
    if case.outputs is not None:  # They are scaled to the microphone that screening would choose.
        screening = FrontEnd(Passthrough(reference=front.separator.reference), case.rate)
        return Estimate(case.outputs, int(screening.estimate(case.wave[None]).reference)), Status.OK
    if not isinstance(front, FrontEnd):
        (whole,) = engine.stream(front, [(case.wave, True)], cue)
        return Estimate(whole.wave, front.separator.reference), whole.status
    image = None if case.images is None or case.images.shape[1] == 1 else case.images[0]
    fit = engine.fit(front, [case.wave], cue, image)
    check(status := Status(int(fit.status)))
    demix = fit.demix if front.dereverb is None else None  # The filter alone would not be all.
    return Estimate(fit.output[0], int(fit.reference), demix, front.stft), status


def _ratios(case: Case, estimate: Estimate) -> tuple[Scores, int]:
    """Means over the talkers, each with its best output; and which is the first talker's."""
    assert case.images is not None
    is_whole = case.images.shape[1] == len(case.wave)
    talkers = case.images[:, estimate.reference if is_whole else 0]
    noise = case.wave[estimate.reference] - talkers.sum(0)
    is_noisy = noise.square().sum() > NO_NOISE * talkers.square().sum()
    talkers = talkers if case.dry is None else case.dry  # Late echoes then count as error.
    if not talkers.any(1).all():
        raise ValueError("a reference is silent")
    references = torch.cat([talkers, noise[None]]) if is_noisy else talkers
    sdr, sir = torch.stack([against_each(references, y) for y in estimate.sources], 2)[
        :, : len(talkers)
    ]
    # One output alone is held to the first talker.
    wanted, outputs = best_pairs(sdr if len(estimate.sources) > 1 else sdr[:1])
    scores = {"sdr": sdr[wanted, outputs].mean(), "sir": sir[wanted, outputs].mean()}
    pairs = zip(talkers[wanted], estimate.sources[outputs], strict=True)
    scores["stoi"] = torch.tensor([intelligibility(*pair, case.rate) for pair in pairs]).mean()
    if (
        is_whole
        and estimate.demix is not None
        and estimate.stft is not None
        and len(references) > 1
    ):
        images = case.images[wanted]
        gains = snr_improvement(
            estimate.demix, images, case.wave - images, estimate.stft, estimate.reference
        )
        scores["snr_improvement"] = gains[range(len(wanted)), outputs].mean()
    return {key: round(float(v), 3) for key, v in scores.items() if v.isfinite()}, outputs[0]


def intelligibility(reference: Tensor, output: Tensor, rate: int) -> float:
    """In per cent; NaN with under 0.4 s of speech, of which pystoi only warns."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = stoi(reference.double().numpy(), output.double().numpy(), rate)
    return torch.nan if found == TOO_SHORT else 100 * found


def against_each(references: Tensor, output: Tensor) -> Tensor:
    """SDR and SIR of one output as an estimate of each reference, (2, reference)."""
    if output.shape[0] <= TAPS * len(references):
        raise ValueError(f"it is too short for SDR with {TAPS} taps")
    # As NumPy arrays, since its torch form fails under threads.
    copies = output.double().expand(len(references), -1).numpy()
    found = fast_bss_eval.bss_eval_sources(
        references.double().numpy(), copies, TAPS, clamp_db=CLAMP, load_diag=1e-12
    )
    return torch.stack([*map(torch.from_numpy, found[:2])])
