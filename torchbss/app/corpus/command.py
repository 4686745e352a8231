"""The run over a corpus, from its lists to the closing summary."""

import sys
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from stat import S_ISREG
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from ..._util.checks import check_choice, check_count, check_range
from ...cues import Activity, Mask
from ...data import files
from ...data.corpus import cut_into_turns, open_corpus
from ...data.journal import Record, written_for
from ...data.utterance import UNEVEN, Utterance
from ...separators import Adaptive
from ..config import Settings
from ..engine import Engine
from ..meetings import diarises
from ..notes import note
from ..outputs import Writer
from . import workers
from .batches import FAULTS, Job, Task, failure, plan
from .destination import Destination
from .distributed import DistributedContext
from .staging import Staging
from .summary import summarise

if TYPE_CHECKING:
    from ..page.writing import Page

GPU_BATCH = 256.0  # seconds
MOST_THREADS = 16  # Each holds a batch.
NO_ARRAY = (
    "nothing was enhanced by an array: every utterance has one usable channel or is too short. "
    "If each channel has a file of its own, say how they are named with --channel-pattern"
)


def run(
    command: str,
    source: Path,
    folder: Path,
    rttm: Path | None,
    settings: Settings,
    pattern: str | None,
    page: "Page | None",
) -> int:
    """Do this process's share of what is left. Returns the exit status."""
    began, options = time.perf_counter(), _checked(settings, rttm)
    engine, writer = (
        Engine(settings, diarises(settings, rttm is not None)),
        Writer.of(settings.config),
    )
    if engine.needs_target:
        raise ValueError("preconditioner=oracle is for one recording")
    corpus = open_corpus(source, options["allow_pipes"], pattern)
    if rttm is not None:
        cut_into_turns(corpus, rttm, options["context"], settings.takes_turns)
    if corpus.subtype and options["format"] != "wav":
        corpus.notes.append("Kaldi itself reads only WAV, though ESPnet and Lhotse take FLAC")
    context = DistributedContext.of(options, settings.device)
    with Destination(folder, corpus, command, engine) as destination:
        before, journal = destination.take(options["overwrite"]), destination.journal
        writer.subtype, writer.check = writer.subtype or corpus.subtype, journal.will_write
        writer.drafts = engine.scratch = journal.drafts

        context = context.joined()
        settings.device = context.device
        try:
            tasks, pending = _begin(destination, before, context, engine)
            if pending:
                _work(Job(engine, writer, journal), tasks, pending, context)
        except OSError as error:
            if context.size == 1:
                raise OSError(f"{error}; the same command will finish what is left") from error
            note(str(error))  # Leaving now would take the other processes along.
        context.wait()
        if context.rank > 0:
            return 0
        show = partial(page.of_corpus, corpus, folder, engine) if page else None
        return _finish(destination, before, context, time.perf_counter() - began, show)


def _checked(settings: Settings, rttm: Path | None) -> dict[str, Any]:
    options = settings.config["corpus"]
    check_choice(options["format"], "corpus.format", ("wav", "flac"))
    check_range(options["context"], "corpus.context", "[0, 3600]")
    if options["workers"] is not None:
        check_count(options["workers"], "corpus.workers", least=1)
    if options["batch_seconds"] is not None:
        check_range(options["batch_seconds"], "corpus.batch_seconds", "[0, inf)")
    if isinstance(settings.cue, Activity | Mask):
        raise ValueError("cue.segments and --mask are for one recording; a corpus takes --rttm")
    if rttm and (settings.cue is not None or isinstance(settings.separator, Adaptive)):
        raise ValueError("--rttm is the cue, and needs a batch separator")
    return options


def _unreachable(utterance: Utterance) -> Record | None:
    """A failure that says nothing of the audio, as when a disk is away, so outputs may stay."""
    try:
        if utterance.problem:
            raise ValueError(utterance.problem)
        for path in utterance.files:
            with files.explained("read", path):
                if not S_ISREG(path.stat().st_mode):
                    raise ValueError(f"{path} is not a regular file")
    except (ValueError, OSError) as error:
        return failure(utterance, error)
    return None


def _is_whole(record: Record, utterance: Utterance, engine: Engine) -> bool:
    """0.4.0 believed headers, so its output may be cut short. Commands are not run to find out."""
    if "whole" in record["made"] or not all(isinstance(t.source, Path) for t in utterance.tracks):
        return True
    with suppress(*FAULTS), engine.open(utterance) as reader:
        return len(reader.kept) / reader.rate < record["samples"] / record["rate"] + UNEVEN
    return False


def _begin(
    destination: Destination, before: dict[str, Record], context: DistributedContext, engine: Engine
) -> tuple[list[Task], dict[str, Record]]:
    """This process's tasks, and by id the records that claim those that are left."""
    tasks, pending, stale = [], {}, []
    corpus = destination.corpus
    for index, utterance in zip(corpus.units(), corpus.utterances, strict=True):
        if not context.is_mine(index):
            continue
        old, made = before.get(utterance.id), destination.made_from(utterance)
        if _unreachable(utterance):
            stale += (
                destination.files_of(old) if old and old["made"]["config"] != made["config"] else []
            )
            continue
        is_done = old is not None and old["status"] == "ok" and destination.holds(old, made)
        is_done = is_done and _is_whole(before[utterance.id], utterance, engine)
        tasks.append(Task(utterance, destination.claims[utterance.id], wanted=not is_done))
        if not is_done:
            stale += destination.files_of(old) if old else []
            made["turn"] = old["made"]["turn"] + 1 if old else 0
            pending[utterance.id] = {"id": utterance.id, "status": "pending", "made": made}
    if pending:  # Until the work is done, nothing here may pass for a finished corpus.
        destination.journal.remove(destination.journal.lists())
    destination.journal.remove(stale)
    if pending:
        destination.journal.add(pending.values())
    return tasks, pending


def _work(
    job: Job,
    tasks: list[Task],
    pending: dict[str, Record],
    context: DistributedContext,
) -> None:
    options, on_gpu = job.engine.settings.config["corpus"], workers.uses_threads(context.device)
    count = max(workers.cores() // context.neighbours, 1)
    count = options["workers"] or (min(count + 1, MOST_THREADS) if on_gpu else count)
    seconds = GPU_BATCH * on_gpu if options["batch_seconds"] is None else options["batch_seconds"]
    staging, journal = Staging(job.journal.drafts, count), job.journal
    windows = staging.windows(tasks, batching=seconds > 0)
    batches = (batch for window in windows for batch in plan(window, job.engine, seconds, count))
    pace = 0.2 if sys.stderr.isatty() else 30  # A log needs no animation.
    tqdm.monitor_interval = 0  # Its thread would be running when the workers fork.
    bar = tqdm(total=len(pending), unit=" utterances", disable=context.rank > 0, mininterval=pace)
    with (
        bar,
        closing(staging),
        closing(workers.run(job, batches, min(count, len(pending)))) as results,
    ):
        for records in results:
            for r in records:
                sizes = journal.sizes(written_for(r))
                r["made"] = pending[r["id"]]["made"] | {"sizes": sizes, "whole": True}
                staging.release(r["id"])
            journal.add(records)
            bar.update(len(records))


def _had_no_array(records: list[Any], config: dict[str, Any]) -> bool:
    is_asked = config.get("dereverb") or "Passthrough" in str(config.get("separator"))
    flags = [{*record["flags"]} for record in records if record["status"] == "ok"]
    return bool(flags) and not is_asked and all(f & {"one_channel", "too_short"} for f in flags)


def _finish(
    destination: Destination,
    before: dict[str, Record],
    context: DistributedContext,
    seconds: float,
    show: Callable[[list[Record]], None] | None,
) -> int:
    """Whoever finds every utterance accounted for writes the lists, and may `show` the records."""
    corpus, latest = destination.corpus, destination.journal.records()

    def outcome(utterance: Utterance) -> Record | None:
        record = latest.get(utterance.id)
        holds = destination.holds(record, destination.made_from(utterance))
        return _unreachable(utterance) or (record if holds else None)

    records = [*map(outcome, corpus.utterances)]
    own = [
        r for index, r in zip(corpus.units(), records, strict=True) if context.is_in_shard(index)
    ]
    for text in corpus.notes:
        note(text)
    summarise([record for record in own if record], before, seconds)
    if waiting := records.count(None):
        whose = "the same command will finish them" if None in own else "other shards have them"
        print(f"{waiting} utterances are left, and {whose}. The lists follow the last.")
    else:
        names = destination.complete(every := [record for record in records if record])
        shown = ", ".join(name for name in names if "/" not in name and ".txt" not in name.lower())
        print(f"Wrote {shown} to {destination.folder}.")
        if show is not None:
            show(every)
        if _had_no_array(records, destination.config):
            raise ValueError(NO_ARRAY)
    return int(not all(record and record["status"] == "ok" for record in own))
