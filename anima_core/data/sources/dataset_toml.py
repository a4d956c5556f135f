"""Writing sources as a dataset file."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ...base import toml_file as toml
from ...base.keys import spell
from .dataset import Source
from .dataset_keys import DATASET_KEYS, OUR_KEYS


def source_values(source: Source) -> dict[str, Any]:
    """List a source's settings by their dataset-file keys."""
    parts = {name: getattr(source, name) for name in ("buckets", "captions", "pictures", "clips")}
    return spell(DATASET_KEYS, {"source": source, **parts})


def dataset_file_text(sources: Iterable[Source], spell_path: toml.Spell = toml.absolute) -> str:
    """Format a dataset file. Our own keys are written only if they are in use, because sd-scripts refuses them."""
    lines = []
    plain = source_values(Source(Path()))
    for source in sources:
        values = {k: v for k, v in source_values(source).items() if v != "" and not (k in OUR_KEYS and v == plain[k])}
        shared = [key for key, field in DATASET_KEYS.fields.items() if field.group == "buckets" or key == "batch_size"]
        splitting = {key: values.pop(key) for key in ("validation_split", "validation_seed")}
        if source.validation_split:
            values = values | splitting
            shared = [*shared, *splitting]
        else:
            values.pop("validation_group_duplicates", None)
        lines += ["[[datasets]]", *toml.toml_lines({key: values.pop(key) for key in shared}), ""]
        lines += ["[[datasets.subsets]]", *toml.toml_lines(values, spell_path), ""]
    return "\n".join(lines)
