"""What a run says at its end."""

import sys
from collections.abc import Sequence

from ...data.journal import REPORT, Record
from ..notes import note, unusual

LISTED = 20  # failures; the report has all


def summarise(records: Sequence[Record], before: dict[str, Record], seconds: float) -> None:
    good, failed = ([r for r in records if r["status"] == status] for status in ("ok", "failed"))
    fresh = [record for record in good if record != before.get(record["id"])]
    if again := sum(before.get(record["id"], {}).get("status") == "ok" for record in fresh):
        note(
            f"{again} utterances were done again, since their input, output or settings had changed"
        )
    for record in failed[:LISTED]:
        print(f"torchbss: error: {record['id']}: {record['error']}", file=sys.stderr)
    if failed[LISTED:]:
        print(f"torchbss: error: and {len(failed) - LISTED} more; see {REPORT}", file=sys.stderr)
    audio = sum(record["samples"] / record["rate"] for record in fresh)
    print(
        f"{len(fresh)} utterances written, {len(good) - len(fresh)} kept from before, "
        f"{len(failed)} failed: {audio / 60:.1f} min of audio in {seconds:.1f} s."
    )
    if flags := unusual(good):
        print("Unusual:", ", ".join(f"{count} {flag}" for flag, count in flags.most_common()))
