"""The recordings, with the one change that is meant: `compile` was off by default, and is now left to the run."""

import json

from anima_core.base.settings import settings_of, walk
from anima_core.base.toml_file import tomllib
from anima_core.training.settings import TrainSettings

from .recording import RECORDED


def recorded(name):
    text = (RECORDED / f"{name}.json").read_text(encoding="utf-8")
    if name != "resumed":  # its run file says that it is off
        text = text.replace('"torch_compile = false", ', "").replace(" compile=False", " compile=None")
    return json.loads(text)


_DEFAULTS = {one.key: one.default for _, group, _ in walk("", TrainSettings) for one in settings_of(group)}


def as_read(written):
    """A run's files, with its run file as the keys that differ from their defaults."""
    keys = tomllib.loads("\n".join(written.get("mine.run.toml", ())))
    return written | {"mine.run.toml": {key: value for key, value in keys.items() if value != _DEFAULTS.get(key)}}
