"""How good the toy model's LoRAs are, by a judge that fits the true drawings to their images.

    python benchmarks/quality.py [--design] [--seeds 3] [--work FOLDER] [TABLE ...]

It prints Markdown tables, with the mean and standard deviation over the seeds. All take some hours on one core.
"""

from __future__ import annotations

import argparse
import logging
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.quality_rig.runs import Bench
from benchmarks.quality_rig.tables import TABLES
from benchmarks.quality_rig.tasks import DESIGN, HELD_OUT


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=f"some of: {', '.join(TABLES)}")
    parser.add_argument("--design", action="store_true", help="use the tasks that methods may be tuned on")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--work", type=Path, help="keep the runs here, and reuse those that are here")
    args = parser.parse_args()
    if unknown := set(args.tables) - TABLES.keys():
        parser.error(f"there is no table called {min(unknown)}")
    if args.seeds < 1:
        parser.error("--seeds must be at least 1")
    logging.getLogger("anima_core").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench((args.work or Path(folder)).absolute(), args.seeds)
        for table in map(TABLES.__getitem__, args.tables or TABLES):
            print(f"\n{table.__doc__}\n")
            for number, row in enumerate(table(bench, DESIGN if args.design else HELD_OUT)):
                print(f"| {' | '.join(map(str, row))} |" + f"\n|{'---|' * len(row)}" * (number == 0), flush=True)


if __name__ == "__main__":
    main()
