"""How often `anima_core.likeness` scores the right image above a near miss, with DINOv2's real weights.

    pip install dicebear-core dicebear-styles resvg-py
    npm install @iconify-json/noto @iconify-json/twemoji @iconify-json/fluent-emoji-flat @iconify-json/openmoji
    python benchmarks/likeness.py --emoji node_modules/@iconify-json [--photographs FOLDER] [--design]

`--design` takes the images that the method was chosen on, with the sets emojione, emojione-v1, noto-v1 and fxemoji.
"""

from __future__ import annotations

import argparse
import itertools
import sys
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from PIL import Image

from anima_core import EvaluationSettings
from anima_core.evaluation.scoring.embedding import Features
from anima_core.evaluation.scoring.likeness import likeness_of
from anima_core.jobs.evaluating import embedder_for
from benchmarks.likeness_rig.characters import characters
from benchmarks.likeness_rig.concepts import layouts, poses
from benchmarks.likeness_rig.photographs import photographs
from benchmarks.likeness_rig.styles import styles
from benchmarks.likeness_rig.trial import SIDE, Trial


def outcomes(trials: Iterable[Trial]) -> dict[str, list[bool]]:
    """Score as `likeness` does, but embed each image only once."""
    embedder = embedder_for(EvaluationSettings())
    known: dict[int, tuple[Image.Image, Features]] = {}

    def features(images: Iterable[Image.Image]) -> Features:
        listed = list(images)
        known.update((id(one), (one, embedder.embed(one, SIDE))) for one in listed if id(one) not in known)
        return Features.joined(known[id(one)][1] for one in listed)

    found = defaultdict(list)
    for trial in trials:
        candidates = features(image for pair in trial.pairs for image in (pair.right, pair.wrong))
        scores = likeness_of(trial.kind, features(trial.dataset), features(trial.base), candidates)
        for pair, (right, wrong) in zip(trial.pairs, scores.view(-1, 2).tolist(), strict=True):
            found[pair.near_miss].append(right > wrong)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--emoji", type=Path, help="the folder with Iconify's sets")
    parser.add_argument("--photographs", type=Path, help="a folder with CLASS/SUBJECT/*.jpg")
    parser.add_argument("--design", action="store_true")
    args = parser.parse_args()
    groups = [characters(args.design), poses(args.design)]
    if args.photographs:
        groups.insert(0, photographs(args.photographs, args.design))
    if args.emoji:
        groups += [layouts(args.emoji, args.design), styles(args.emoji, args.design)]
    print("| The near miss | Pairs | Right |\n|---|---|---|")
    for name, wins in outcomes(itertools.chain(*groups)).items():
        print(f"| {name} | {len(wins)} | {sum(wins) / len(wins):.0%} |")


if __name__ == "__main__":
    main()
