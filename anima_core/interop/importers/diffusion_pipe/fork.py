"""bluvoll's fork of diffusion-pipe. It names the text encoder `qwen_path`, and has caption options in `[model]`."""

from __future__ import annotations

from typing import Any

from ....base.values import fraction, loose_flag, loose_text, lower_text, natural
from ..table import Table
from ..translation import Translation


def is_fork(model: Table) -> bool:
    return model.has("qwen_path")


def caption_values(t: Translation, model: Table) -> dict[str, Any]:
    """Return its caption options by dataset-file keys. Only those that are on are set."""
    if not is_fork(model):
        return {}
    values = {
        "shuffle_caption": model.get("shuffle_tags", loose_flag),
        "caption_tag_dropout_rate": model.get("tag_dropout_percent", fraction),
        "caption_dropout_rate": model.get("caption_dropout_percent", fraction),
        "keep_tokens": model.get("shuffle_keep_first_n", natural),
        "caption_separator": model.get("tag_delimiter", loose_text, "").strip(),
    }
    if model.get("cache_text_embeddings", loose_flag, True):
        keys = ["shuffle_tags", "tag_dropout_percent", "caption_dropout_percent", "caption_mode"]
        model.ignore(keys, "the fork changes no captions while it caches text embeddings")
        return {}
    if model.get("caption_mode", lower_text, "tags") != "tags":
        model.lacks("caption_mode", "_nl.txt files are not read; with enable_wildcard each line of a .txt is a caption")
    if values["shuffle_caption"] or values["caption_tag_dropout_rate"]:
        t.differs.append("Tags are shuffled and dropped in caption_variants cached ways, and not anew at each step.")
    return {key: value for key, value in values.items() if value}
