"""How many planted copies are found among a folder's images, and how the time grows with their number.

    python benchmarks/near_duplicates.py FOLDER [--copies 200] [--scaling]

The folder's own images should all differ. A pair of them that is reported counts as false, and is listed.
"""

from __future__ import annotations

import argparse
import random
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

sys.path.insert(0, str(Path(__file__).parents[1]))

from anima_core.data.duplicates.groups import near_duplicates
from anima_core.data.duplicates.matching import matching_pairs
from anima_core.data.duplicates.signatures import signature_of
from anima_core.data.media.rendering import render_small
from anima_core.data.sources.dataset import Source
from anima_core.data.sources.scan import scan

Change = Callable[[Image.Image, random.Random], Image.Image]


def resized(image: Image.Image, rng: random.Random) -> Image.Image:
    scale = max(rng.uniform(0.3, 0.9), 48 / min(image.size))
    size = round(image.width * scale), round(image.height * scale)
    return image.resize(size, rng.choice([Image.Resampling.BILINEAR, Image.Resampling.LANCZOS]))


def cropped(image: Image.Image, rng: random.Random) -> Image.Image:
    """Cut up to 8% off each side."""
    left, top, right, bottom = (rng.uniform(0, 0.08) * image.size[side % 2] for side in range(4))
    return image.crop((round(left), round(top), round(image.width - right), round(image.height - bottom)))


KINDS: dict[str, tuple[Change, bool]] = {
    "resized": (resized, False),
    "recompressed": (lambda image, rng: image, True),
    "cropped": (cropped, False),
    "all three": (lambda image, rng: resized(cropped(image, rng), rng), True),
}
"""Each with whether it is saved as a JPEG, at a quality from 30 to 90."""


def plant(image: Image.Image, kind: str, stem: Path, rng: random.Random) -> Path:
    change, is_lossy = KINDS[kind]
    path = stem.with_suffix(".jpg" if is_lossy else ".png")
    change(image, rng).save(path, quality=rng.randint(30, 90), compress_level=1)
    return path


def accuracy(folder: Path, copies: int, work: Path) -> None:
    rng, items = random.Random(0), list({item.digest: item for item in scan([Source(folder)]).items}.values())
    origin, planted = {item.path: item.path for item in items}, {}
    for number, item in enumerate(rng.sample(items, min(copies, len(items)))):
        kind = list(KINDS)[number % len(KINDS)]
        path = plant(render_small(item, 1024), kind, work / str(number), rng)
        origin[path], planted[path] = item.path, kind
    items += scan([Source(work)]).items
    start, largest, groups = time.perf_counter(), near_duplicates(items, None), defaultdict(list)
    seconds = time.perf_counter() - start
    for item in (item for item in items if item.digest in largest):
        groups[largest[item.digest]].append(item.path)
    pairs = [pair for group in groups.values() for pair in combinations(group, 2)]
    false = [(a, b) for a, b in pairs if origin[a] != origin[b]]
    found = Counter(planted[b] for a, b in pairs if origin[a] == origin[b])
    print(f"{len(items)} images in {seconds:.1f} s. Found {found.total()} of {len(planted)} copies.")
    print(*(f"  {kind}: {found[kind]} of {count}" for kind, count in Counter(planted.values()).items()), sep="\n")
    print(f"False: {len(false)} of {len(pairs)} pairs.", *{f"  {origin[a]} {origin[b]}" for a, b in false}, sep="\n")


def scaling() -> None:
    """Compare the signatures of smooth noise, of which every tenth has a cropped copy."""
    rng, noise = random.Random(0), np.random.default_rng(0)
    for count in (1_000, 5_000, 20_000, 80_000):
        rows, wanted = list[Any](), set()
        while len(rows) < count:
            layers = [Image.fromarray(noise.integers(0, 256, (side, side, 3), np.uint8)) for side in (3, 6, 16)]
            coarse, middle, fine = (layer.resize((64, 64), Image.Resampling.BICUBIC) for layer in layers)
            rows.append(signature_of(image := Image.blend(Image.blend(coarse, middle, 0.35), fine, 0.2)))
            if len(rows) % 10 == 0:
                wanted.add((len(rows) - 1, len(rows)))
                rows.append(signature_of(cropped(image, rng)))
        start, found = time.perf_counter(), set(matching_pairs(np.array(rows)))
        share = len(found & wanted) / len(wanted)
        print(f"{count} images: {time.perf_counter() - start:.1f} s, {share:.1%} found, {len(found - wanted)} false")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--copies", type=int, default=200)
    parser.add_argument("--scaling", action="store_true", help="time the comparison of up to 80,000 made-up images")
    args = parser.parse_args()
    if not (args.folder or args.scaling):
        parser.error("name a folder, or --scaling")
    if args.folder:
        with tempfile.TemporaryDirectory() as work:
            accuracy(args.folder, args.copies, Path(work))
    if args.scaling:
        scaling()


if __name__ == "__main__":
    main()
