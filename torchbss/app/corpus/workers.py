"""Keeping every core, or the GPU, busy with batches.

Each worker reads, fits and writes by itself, so the three overlap. On a CPU the workers are
processes with one thread each, which scales best and makes results the same on any number of
cores. On a GPU they are threads that take turns at it.
"""

import ctypes
import multiprocessing
import os
import platform
import signal
import threading
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager
from itertools import islice
from multiprocessing.util import Finalize
from typing import Any

import torch

from ...data.journal import Record
from ...data.sources import forget_made
from ..cluster import WORKERS
from .batches import Job, Task

KEEP_FREED_MEMORY = {-3: 32 << 20, -1: 128 << 20}  # M_MMAP_THRESHOLD, M_TRIM_THRESHOLD

_job: Job  # of a worker process


def cores() -> int:
    """Those that torch would use, which follows OMP_NUM_THREADS and the process's affinity."""
    return torch.get_num_threads()


def run(
    job: Job, batches: Iterable[Sequence[Task]], workers: int
) -> Generator[list[Record], None, None]:
    """The records of each batch, as they are finished."""
    with _one_thread():
        if workers <= 1:
            yield from map(job, batches)
        elif uses_threads(job.engine.settings.device):
            job.engine.turn = threading.Lock()
            yield from _share(futures.ThreadPoolExecutor(workers), job, batches, workers)
        else:
            pool = futures.ProcessPoolExecutor(workers, WORKERS, _start, (job,))
            yield from _share(pool, _work, batches, workers)


def uses_threads(device: torch.device) -> bool:
    return device.type != "cpu"


@contextmanager
def _one_thread() -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)
        forget_made()


def _share(
    pool: futures.Executor, work: Any, batches: Iterable[Sequence[Task]], workers: int
) -> Iterator[list[Record]]:
    waiting = iter(batches)
    try:
        running = {pool.submit(work, batch) for batch in islice(waiting, 3 * workers)}
        while running:
            done, running = futures.wait(running, return_when=futures.FIRST_COMPLETED)
            running |= {pool.submit(work, batch) for batch in islice(waiting, len(done))}
            yield from (future.result() for future in done)
    except futures.BrokenExecutor:
        raise OSError(
            "a worker was killed, perhaps for lack of memory; run again with fewer corpus.workers"
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start(job: Job) -> None:
    global _job
    _job = job
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if platform.libc_ver()[0] == "glibc":  # Fresh pages for each utterance would cost a tenth.
        for setting in KEEP_FREED_MEMORY.items():
            ctypes.CDLL(None).mallopt(*setting)
    Finalize(None, forget_made, exitpriority=0)
    threading.Thread(target=_follow_parent, daemon=True).start()


def _follow_parent() -> None:
    """Otherwise a worker would outlive a parent that is killed."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _work(batch: Sequence[Task]) -> list[Record]:
    return _job(batch)
