"""`Frames` on kernels."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from ..eager import tracked
from .derivatives import Chained
from .frames import Frames
from .library import Batch


@dataclass
class TunedFrames(Frames):
    """`data` is in the layout of the batch's backend."""

    batch: Batch

    def spectra(self) -> Tensor:
        return self.batch.unpack(self.data)

    def covariance(self) -> Tensor:
        return self._run("covariance") * self.share

    def covariances(self, weight: Tensor) -> Tensor:
        return self._run("covariances", weight) * self.share.real[..., None]

    def energy(self) -> Tensor:
        return self._run("energy")

    def project(self, W: Tensor, last_use: bool = False) -> Frames:
        # On a CPU, fresh pages cost several times what the pass does.
        in_place = last_use and W.is_cpu and W.shape[2] == W.shape[3]
        if not in_place or tracked(W, self.data) or is_compiling():
            return replace(self, data=self._run("project", W))
        self.batch.project_(W, self.data)
        return replace(self)

    def power(self, W: Tensor, pooled: bool) -> Tensor:
        return self._run("power", W, pooled)

    def moment(self, W: Tensor, weight: Tensor) -> Tensor:
        return self._run("moment", W, weight) * self.share

    def law_moment(self, W: Tensor, law: Tensor) -> Tensor:
        return self._run("law_moment", W, law) * self.share

    def _run(self, name: str, *inputs: Any) -> Tensor:
        if not tracked(self.data) or is_compiling():
            return getattr(self.batch, name)(*inputs, self.data)
        result, self.data = Chained.apply(*self.batch, *inputs, self.data, name)
        return result
