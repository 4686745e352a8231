"""Make a scene set of docs/quality.md, after downloading the public recordings that it needs.

    python -m benchmarks.scenes SET OUT [--count N] [--seed 0] [--data FOLDER] [--clones FOLDER]

Each scene is a .npz file in OUT. docs/reproducing.md says what it holds.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from numpy.random import Generator, default_rng
from tqdm import trange

from .binaural import binaural
from .download import download, options
from .meetings import crowded, meeting, varied
from .one_talker import anywhere, walking
from .recordings import Recordings
from .scene import Scene
from .tablet import faulty, rival, tablet


class SceneSet(NamedTuple):
    make: Callable[[Recordings, int, Generator], Scene]
    scenes: int
    datasets: list[str]


SETS = {
    "anywhere": SceneSet(anywhere, 100, ["test-clean", "ambient", "events"]),
    "walking": SceneSet(walking, 20, ["test-clean", "ambient"]),
    "meeting": SceneSet(meeting, 5, ["test-clean", "ambient"]),
    "varied": SceneSet(varied, 16, ["test-clean", "ambient"]),
    "crowded": SceneSet(crowded, 5, ["test-clean", "ambient"]),
    "tablet": SceneSet(tablet, 48, ["test-other", "talkers", "ambient"]),
    "faulty": SceneSet(faulty, 24, ["test-other", "talkers", "ambient"]),
    "rival": SceneSet(rival, 24, ["talkers"]),
    "binaural": SceneSet(binaural, 6, ["test-other", "responses"]),
}


def main() -> None:
    parser = options("python -m benchmarks.scenes", __doc__)
    parser.add_argument("set", choices=SETS)
    parser.add_argument("out", type=Path, help="a folder without scenes")
    parser.add_argument("--count", type=int, help="make this many scenes, not the whole set")
    parser.add_argument("--seed", type=int, default=0, help="the published figures use 0")
    args = parser.parse_args()
    make, count, datasets = SETS[args.set]
    count = count if args.count is None else args.count
    if count < 1 or args.seed < 0:
        parser.error("--count must be at least 1, and --seed at least 0")
    if any(args.out.glob("*.npz")):  # The benchmarks would score the old with the new.
        parser.error(f"{args.out} already holds scenes; delete them or choose another folder")
    try:
        args.out.mkdir(parents=True, exist_ok=True)
        download(datasets, args.data, args.clones)
        data = Recordings(args.data)
        for index in trange(count, unit="scene", disable=None):
            make(data, index, default_rng([args.seed, index])).save(args.out, index)
    except OSError as error:
        sys.exit(str(error))
    print(f"Wrote {count} of {args.set}'s scenes to {args.out}")


if __name__ == "__main__":
    main()
