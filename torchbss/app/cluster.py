"""Who starts a job's processes: SLURM or Lightning, and how each starts its workers."""

import multiprocessing
import os
import sys
from typing import Any

# A forked worker has torch and the kernels loaded already, which saves seconds.
WORKERS = multiprocessing.get_context("fork" if sys.platform == "linux" else None)


def plugins(devices: object, nodes: int) -> list[Any]:
    """Lightning takes any SLURM job for one that `srun` has started, and would start nothing.

    But a script under `sbatch` is one process, however many tasks the job has.
    """
    from lightning.fabric.plugins.environments import LightningEnvironment

    if "SLURM_NTASKS" not in os.environ or "TORCHELASTIC_RUN_ID" in os.environ:
        return []
    step = os.environ.get("SLURM_STEP_ID") or os.environ.get("SLURM_STEPID") or "-1"
    is_srun = 0 <= int(step) < 1 << 31  # The job's own shell has a number beyond these.
    if is_srun and int(os.environ["SLURM_NTASKS"]) > 1:
        if isinstance(devices, int) and int(os.environ["SLURM_NTASKS"]) != devices * nodes > 0:
            raise ValueError(f"srun must start {devices * nodes} tasks, one for each device")
        return []
    if nodes > 1:
        raise ValueError(f"{nodes} nodes need `srun` before the command")
    return [LightningEnvironment()]
