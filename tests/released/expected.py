"""The recordings, with the one change that is meant: `compile` was off by default, and is now left to the run."""

import json

from .recording import RECORDED


def recorded(name):
    text = (RECORDED / f"{name}.json").read_text(encoding="utf-8")
    if name != "resumed":  # its run file says that it is off
        text = text.replace('"torch_compile = false", ', "").replace(" compile=False", " compile=None")
    return json.loads(text)
