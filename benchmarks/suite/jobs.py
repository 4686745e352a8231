"""What is timed: each of torchbss's modules, with the peers that do the same."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import torch
import torchiva
from torchiva.models import GaussModel, LaplaceModel, NMFModel

import torchbss
from torchbss import priors
from torchbss.cues import Mask

from .. import peers, plain
from ..peers import Contender, Model, from_torchiva
from .inputs import RATE


class Job(NamedTuple):
    ours: Callable  # of the input and its lengths
    peers: dict[str, Contender]  # Plain torch counts only where none of the others can run.
    talkers: int  # in the scene; none if it does not separate
    passes: int  # the least reads of the spectra
    operations: float  # the least arithmetic per bin and frame, in its leading terms
    on_waves: bool = False
    online: bool = False


def _batch(module, rivals, talkers, n_iter, operations, mics, **options):
    """Whitening and the output add two passes to the iterations."""
    return Job(module, rivals, talkers, n_iter + 2, n_iter * operations + 12 * mics**2, **options)


def _prior(name):
    """Ours and torchiva's. Where it has no such model, it runs ours."""
    ours = getattr(priors, name)()
    own = {"Laplace": LaplaceModel, "Gauss": GaussModel, "LowRank": NMFModel}.get(name)
    return ours, own() if own else Model(ours)


def five(shape, n_iter=5, prior="Gauss"):
    mics, (ours, theirs) = shape.mics, _prior(prior)
    module = torchbss.FIVE(n_iter, prior=None if prior == "Gauss" else ours)
    rivals = {"torchiva": from_torchiva(torchiva.FIVE(n_iter, model=theirs))}
    return _batch(module, rivals, 1, n_iter, 8 * mics + 4 * mics**2, mics)


def auxiva(shape, n_iter=20, prior="Gauss", update="ip2", n_src=None):
    mics, (ours, theirs) = shape.mics, _prior(prior)
    sources, ours = n_src or mics, None if prior == "Gauss" else ours
    module = torchbss.AuxIVA(n_iter, n_src=n_src, update=update, prior=ours)
    options = {"n_src": sources, "model": theirs}
    rivals = {
        "torchiva IP": from_torchiva(torchiva.AuxIVA_IP(n_iter, **options)),
        "torchiva ISS": from_torchiva(torchiva.T_ISS(n_iter, **options)),
    }
    if sources == mics == 2:
        rivals["torchiva IP2"] = from_torchiva(torchiva.AuxIVA_IP2(n_iter, model=theirs))
    if prior in ("Gauss", "Laplace"):
        rivals |= peers.pyroomacoustics("auxiva", n_src=sources, n_iter=n_iter, model=prior.lower())
        if sources == mics:
            rivals |= peers.ssspy(f"Aux{prior}IVA", n_iter, spatial_algorithm="ISS")
    if prior == "LowRank" and sources == mics:
        rivals |= peers.pyroomacoustics("ilrma", n_iter=n_iter)
        rivals |= peers.ssspy("GaussILRMA", n_iter, n_basis=2, spatial_algorithm="ISS")
    operations = 8 * mics * sources + (3 + 2 * sources) * mics**2
    return _batch(module, rivals, 2, n_iter, operations, mics)


def ogive(shape, n_iter=50, **options):
    rivals = {"plain torch": Contender(partial(plain.ogive, n_iter=n_iter, step_size=0.3), power=1)}
    return _batch(torchbss.OGIVE(n_iter, **options), rivals, 1, n_iter, 16 * shape.mics, shape.mics)


def ngiva(shape, n_iter=20):
    rivals = peers.ssspy("NaturalGradLaplaceIVA", n_iter)
    rivals["plain torch"] = Contender(partial(plain.ngiva, n_iter=n_iter))
    rivals = {name: peer._replace(power=shape.n_fft / 2) for name, peer in rivals.items()}
    return _batch(torchbss.NGIVA(n_iter), rivals, 2, n_iter, 16 * shape.mics**2, shape.mics)


def wpe(shape, n_iter=3):
    rivals = {"torchiva": from_torchiva(torchiva.WPE(n_iter))}
    operations = (4 * 6**2 + 8 * 5) * shape.mics**2  # with five taps
    return Job(torchbss.WPE(n_iter=n_iter), rivals, 0, n_iter + 1, n_iter * operations)


def mvdr(shape, n_iter=None):
    """From a mask to the output. In a backward pass the mask gets a gradient too."""
    module = torchbss.MVDR()

    @cache
    def values(batch, bins, frames, device):
        with torch.inference_mode(False):
            mask = torch.rand(batch, bins, frames, generator=torch.Generator().manual_seed(0))
            return mask.to(device)

    def mask(X, freq):
        found = values(len(X), X.shape[freq], X.shape[3], X.device)
        return found.detach().requires_grad_(X.requires_grad)

    rivals = {"torchaudio": from_torchiva(lambda X: peers.souden_mvdr(X, mask(X, 2)))}
    job = _batch(None, rivals, 0, 1, 7 * shape.mics**2, shape.mics)
    return job._replace(ours=lambda X, lengths: module(X, lengths, Mask(mask(X, 1))))


def online(shape, kind, n_iter=None):
    module, mics = kind(), shape.mics
    loop, operations = {
        torchbss.OnlineNGIVA: (plain.online_ngiva, 8 * mics**3 + 16 * mics**2),
        torchbss.OnlineAuxIVA: (plain.online_auxiva, 4 / 3 * mics**4 + 10 * mics**3),
    }[kind]
    rivals = {"plain torch": Contender(loop, power=1)}
    return Job(lambda X, _: module(X)[0], rivals, 2, 2, operations, online=True)


def front_end(shape, n_iter=None):
    """The blind one. `benchmarks.everyday` times the default."""
    separator = torchbss.FIVE() if n_iter is None else torchbss.FIVE(n_iter)
    module = torchbss.FrontEnd(separator, RATE, n_fft=shape.n_fft)
    chain = partial(peers.torchiva_chain, n_fft=shape.n_fft, n_iter=n_iter or 5)
    job = five(shape, module.separator.n_iter)
    return job._replace(ours=module, peers={"torchiva": Contender(chain)}, on_waves=True)


def streaming_front_end(shape, n_iter=None):
    stream = torchbss.StreamingFrontEnd(sample_rate=RATE, n_fft=shape.n_fft)

    def ours(wave, _):
        y, state = stream(wave)
        return torch.cat([y, stream.flush(state)], 2)

    rivals = {"plain torch": Contender(plain.between_transforms(plain.online_auxiva, shape.n_fft))}
    return online(shape, torchbss.OnlineAuxIVA)._replace(ours=ours, peers=rivals, on_waves=True)


PRIORS = "Laplace", "StudentT", "Smoothed", "LowRank", "Neural"

# From a name to a function of the shape, which also takes `n_iter`.
MAIN = {
    "FrontEnd": front_end,
    "FIVE": five,
    "OGIVE": ogive,
    "NGIVA": ngiva,
    "AuxIVA": auxiva,
    "AuxIVA-2": partial(auxiva, n_src=2),
    "MVDR": mvdr,
    "WPE": wpe,
    "OnlineAuxIVA": partial(online, kind=torchbss.OnlineAuxIVA),
    "OnlineNGIVA": partial(online, kind=torchbss.OnlineNGIVA),
}
# These share their kernels with one of those, so by default they get fewer shapes.
VARIANTS = {
    **{f"FIVE-{name}": partial(five, prior=name) for name in PRIORS},
    "OGIVE-natural": partial(ogive, preconditioner="natural"),
    "AuxIVA-iss": partial(auxiva, update="iss"),
    "AuxIVA-LowRank": partial(auxiva, prior="LowRank"),
    "StreamingFrontEnd": streaming_front_end,
}
JOBS = MAIN | VARIANTS
