"""How many planted faults `anima check --kind character` names, and how many good images with them.

    pip install dicebear-core dicebear-styles resvg-py
    python benchmarks/curation.py [--photographs FOLDER] [--design]

`--design` takes the subjects that the method and its thresholds were chosen on.
"""

from __future__ import annotations

import argparse
import random
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from PIL import Image, ImageFilter, ImageOps

from anima_core import Source, scan
from anima_core.base.callbacks import QUIET
from anima_core.jobs.curating import review
from benchmarks.likeness_rig.characters import DESIGN, HELD_OUT, Artist
from benchmarks.likeness_rig.trial import BACKGROUNDS

Subjects = Mapping[tuple[str, str], Sequence[Image.Image]]
"""By their class and name."""


def photographed(folder: Path, is_design: bool) -> Subjects:
    def opened(path: Path) -> Image.Image:
        return ImageOps.contain(ImageOps.exif_transpose(Image.open(path)).convert("RGB"), (768, 768))

    places = sorted(folder.glob("*/*/"))[0 if is_design else 1 :: 2]
    return {(place.parent.name, place.name): list(map(opened, sorted(place.iterdir()))) for place in places}


def drawn(is_design: bool) -> Subjects:
    subjects = {}
    for style in DESIGN if is_design else HELD_OUT:
        artist = Artist(style)
        for number in range(10):
            character = artist.character()
            subjects[style, str(number)] = [artist.draw(character, artist.rng.choice(BACKGROUNDS)) for _ in range(8)]
    return subjects


def planted(subjects: Subjects) -> Iterator[tuple[Sequence[Image.Image], dict[str, Image.Image]]]:
    """Every other stranger is of the subject's own class, where that has another."""
    rng = random.Random(0)
    for subject, images in subjects.items():
        others = [other for other in subjects if other != subject]
        for alike in ([other for other in others if other[0] == subject[0]], others):
            side = max(images[0].size)
            yield (
                images,
                {
                    "outliers": rng.choice(subjects[rng.choice(alike or others)]),
                    "blurred": rng.choice(images).filter(ImageFilter.GaussianBlur(side / rng.uniform(60, 200))),
                    "tiny": ImageOps.contain(rng.choice(images), (rng.randint(36, side // 4),) * 2),
                    "blank": Image.effect_noise((side, side), 2).convert("RGB"),
                },
            )


def counts_for(subjects: Subjects) -> Counter[str]:
    counts = Counter[str]()
    for images, faults in planted(subjects):
        with tempfile.TemporaryDirectory() as folder:
            for name, image in (*enumerate(images), *faults.items()):
                image.save(Path(folder, f"{name}.jpg"), quality=92)
            for fix in review(scan([Source(Path(folder))]), "character", None, QUIET).fixes:
                counts[fix.kind] += any(path.stem == fix.kind for path in fix.paths)
                counts[f"good as {fix.kind}"] += sum(path.stem.isdigit() for path in fix.paths)
        counts["folders"] += 1
        counts["good"] += len(images)
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--photographs", type=Path, help="a folder with CLASS/SUBJECT/*.jpg")
    parser.add_argument("--design", action="store_true")
    args = parser.parse_args()
    groups = {"Photographs": photographed(args.photographs, args.design)} if args.photographs else {}
    print("| Images | Fault | Found | Good images named |\n|---|---|---|---|")
    for title, subjects in (groups | {"Drawn characters": drawn(args.design)}).items():
        counts = counts_for(subjects)
        for kind in ("outliers", "blurred", "tiny", "blank"):
            wrong = f"{counts[f'good as {kind}']} of {counts['good']}"
            print(f"| {title} | {kind} | {counts[kind]} of {counts['folders']} | {wrong} |", flush=True)


if __name__ == "__main__":
    main()
