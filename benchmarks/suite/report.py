"""Records as CSV and as Markdown."""

import csv
import math

GOAL = 2  # times the fastest peer


def text(value):
    if isinstance(value, bool):
        return "yes" * value
    if not isinstance(value, float):
        return str(value)
    return "" if math.isnan(value) else f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"


def row(values):
    return f"| {' | '.join(map(text, values))} |"


def table(header, rows):
    return (
        "\n".join([row(header), "|---" + "|--:" * (len(header) - 1) + "|", *map(row, rows)]) + "\n"
    )


def listing(records):
    return table([name.replace("_", " ") for name in records[0]._fields], records)


def write_csv(records, path):
    with path.open("w", newline="") as file:
        rows = (map(text, record) for record in records)
        csv.writer(file, lineterminator="\n").writerows([records[0]._fields, *rows])


def grid(cells):
    """Speed-ups, a shape to a row and a job to a column. Those under the goal are bold."""
    jobs, shapes = (
        dict.fromkeys(column) for column in zip(*(cell[:2] for cell in cells), strict=True)
    )
    found = {}
    for cell in cells:
        shown = (
            f"{math.floor(10 * cell.speed_up) / 10:.1f}"
            if cell.speed_up < 10
            else f"{cell.speed_up:.0f}"
        )
        found[cell[:2]] = f"**{shown}**" if cell.speed_up < GOAL else shown
    return table(
        ["", *jobs], [[shape, *(found.get((job, shape), "") for job in jobs)] for shape in shapes]
    )


def summary(cells):
    short = sum(cell.speed_up < GOAL for cell in cells)
    parts = [f"{short} of {len(cells)} cells are under {GOAL} times their fastest peer.\n"]
    for direction in dict.fromkeys(cell.direction for cell in cells):
        parts += (
            f"### Speed-ups, {direction}\n",
            grid([c for c in cells if c.direction == direction]),
        )
    return "\n".join([*parts, "### Every cell\n", listing(cells)])
