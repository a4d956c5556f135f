"""The argument parser. argparse itself keeps only the last value of a repeated option."""

from __future__ import annotations

import argparse
from typing import Any, NoReturn

from ..base.errors import AnimaError


class _StoreOnce(argparse.Action):
    """A parser is used once, so the action can remember what it has stored."""

    is_stored = False

    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, option: str | None = None) -> None:
        if self.is_stored and value != getattr(namespace, self.dest):
            parser.error(f"{option} is given twice, with different values, and takes only one")
        self.is_stored = True
        setattr(namespace, self.dest, value)


class Parser(argparse.ArgumentParser):
    """Its subcommands get parsers of the same class."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.register("action", None, _StoreOnce)

    def error(self, message: str) -> NoReturn:
        raise AnimaError(f"{message}. See `{self.prog} --help`.")
