"""The names of sd-scripts' cache files and of the arrays in them, and reading and writing those files."""

from __future__ import annotations

import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ...base.errors import AnimaError
from ...base.files import atomic
from ...data.media.buckets import Size
from ...data.sources.dataset import Item
from ...families.wan_vae.network import SPACE_FACTOR

Arrays = dict[str, np.ndarray[Any, Any]]

ANIMA, SD, SDXL, FLUX = "anima", "sd", "sdxl", "flux"
EMBEDS, EMBEDS_MASK, T5_IDS, T5_MASK = "prompt_embeds", "attn_mask", "t5_input_ids", "t5_attn_mask"


def stored_size(item: Item) -> Size:
    return item.size[::-1] if item.orientation >= 5 else item.size


def latents_file(item: Item, model: str = ANIMA) -> Path:
    width, height = stored_size(item)
    return item.path.with_name(f"{item.path.stem}_{width:04}x{height:04}_{model}.npz")


def text_file(item: Item) -> Path:
    return item.path.with_name(f"{item.path.stem}_{ANIMA}_te.npz")


def ending(bucket: Size, model: str) -> str:
    """Return the suffix of an array's name. SD and SDXL files hold one size, and the others any number."""
    return "" if model in (SD, SDXL) else f"_{bucket[1] // SPACE_FACTOR}x{bucket[0] // SPACE_FACTOR}"


def namesakes(items: Iterable[Item]) -> set[Path]:
    """Find images such as `a.png` and `a.jpg`, whose cache files would have the same names."""
    by_stem: dict[str, set[Path]] = defaultdict(set)
    for item in items:
        by_stem[str(item.path.with_suffix(""))].add(item.path)
    return {path for paths in by_stem.values() if len(paths) > 1 for path in paths}


def checksums(path: Path) -> dict[str, int]:
    """Read each array's name and CRC from the zip directory. A missing or damaged file has none."""
    try:
        with zipfile.ZipFile(path) as archive:
            return {member.filename.removesuffix(".npy"): member.CRC for member in archive.infolist()}
    except (OSError, zipfile.BadZipFile, ValueError):
        return {}


def read_arrays(path: Path, names: Iterable[str] | None = None) -> Arrays:
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as stored:
            return {name: stored[name] for name in (stored.files if names is None else names)}
    except Exception as error:  # zipfile, zlib and numpy each have their own
        raise AnimaError(f"{path} is damaged ({error}). Delete it, and its image is encoded anew.") from error


def update_file(
    path: Path, arrays: Mapping[str, Any], keep: Callable[[str], bool] | None = None, compress: bool = False
) -> bool:
    """Write arrays, with the existing ones that `keep` accepts. Returns whether the file changed."""
    try:
        old = read_arrays(path)
    except AnimaError:
        old = {}
    new = {**{name: array for name, array in old.items() if keep and keep(name)}, **arrays}
    if new.keys() == old.keys() and all(np.array_equal(old[name], array) for name, array in arrays.items()):
        return False
    with atomic(path, overwrite=True) as file:  # the arrays that are kept are written again
        (np.savez_compressed if compress else np.savez)(file, **new)
    return True
