"""The metadata of a published LoRA: what LoRA managers read, and no path of the machine that trained it."""

from __future__ import annotations

import base64
import io
import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import PureWindowsPath

from PIL import Image, ImageOps

from ...base.errors import some_of
from ...weights.metadata import DEPTH_KEY, TAGS_KEY

TRIGGER_KEY, THUMBNAIL_KEY, MODEL_KEY = "modelspec.trigger_phrase", "modelspec.thumbnail", "ss_sd_model_name"
_ABOUT_THE_DATASET = TAGS_KEY, "ss_dataset_dirs", "ss_reg_dataset_dirs", "ss_datasets"
_FILE_NAMES = MODEL_KEY, "ss_vae_name", "ss_output_name"
_PATH = re.compile(r"""(?:^|[\s"'=(\[,;`])(?:[A-Za-z]:[\\/]|\\{2,}\w|(?:~|\.\.?)?/[^\s/"']+[^/"']*/|file:/)""")
_THUMBNAIL_SIDE = 256


def holds_a_path(text: str) -> bool:
    return bool(_PATH.search(text))


def tag_counts(metadata: Mapping[str, str]) -> dict[str, Counter[str]]:
    """Read the tags of each folder. Some trainers name a folder by its whole path, which is cut to the last part."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    with suppress(KeyError, ValueError, TypeError, AttributeError):
        for folder, tags in json.loads(metadata[TAGS_KEY]).items():
            counts[PureWindowsPath(folder).name].update({t: int(n) for t, n in tags.items() if not holds_a_path(t)})
    return counts


def cleaned(
    metadata: Mapping[str, str], triggers: list[str], strip_tags: bool, note: Callable[[str], None]
) -> dict[str, str]:
    """Keep sd-scripts' and modelspec's keys. The trigger words are also tags, since some managers read only those."""
    kept = {key: text for key, text in metadata.items() if key.startswith(("ss_", "modelspec.")) or key == DEPTH_KEY}
    kept = {key: PureWindowsPath(text).name if key in _FILE_NAMES else text for key, text in kept.items()}
    for key in _ABOUT_THE_DATASET if strip_tags else [TAGS_KEY]:
        kept.pop(key, None)
    if private := [key for key, text in kept.items() if holds_a_path(text) and not text.startswith("data:image/")]:
        note(f"Left out of the metadata, for holding a path: {some_of(private, 10)}.")
    tags = {} if strip_tags else tag_counts(metadata)
    if missing := [word for word in triggers if not any(word in own for own in tags.values())]:
        tags["trigger words"] = Counter(
            dict.fromkeys(missing, max([1, *(n for t in tags.values() for n in t.values())]))
        )
    added = {TAGS_KEY: json.dumps(tags) if tags else "", TRIGGER_KEY: ", ".join(triggers)}
    return {key: text for key, text in (kept | added).items() if text and key not in private}


def thumbnail_of(image: Image.Image) -> str:
    ImageOps.contain(image, (_THUMBNAIL_SIDE, _THUMBNAIL_SIDE)).save(buffer := io.BytesIO(), "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
