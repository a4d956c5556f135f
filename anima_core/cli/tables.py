"""The output of `anima sweep` and `anima compare`."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import TYPE_CHECKING

from .signals import stopping_on_signals
from .terminal import Terminal

if TYPE_CHECKING:
    from ..evaluation.table import Table


def show(job: Callable[[], Table], as_json: bool, terminal: Terminal) -> bool:
    """Run the job and print its table. Returns `Table.is_sound`."""
    with redirect_stdout(sys.stderr), stopping_on_signals(terminal.ask_to_stop):
        table = job()
    files = [f"The {what} is {path}." for what, path in (("grid", table.grid), ("table", table.text_file)) if path]
    print(json.dumps(table.as_json(), indent=1) if as_json else "\n".join([table.as_text(), *files]))
    return table.is_sound
