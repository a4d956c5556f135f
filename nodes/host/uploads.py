"""Taking a dataset's files from the browser, into a folder inside the host's input folder."""

from __future__ import annotations

import asyncio
import json
import math
import os
import re
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import IO, Any

from aiohttp import web
from comfy.cli_args import args

from ...anima_core.base.errors import AnimaError, require
from ...anima_core.base.files import numbered
from ...anima_core.base.values import clean_path
from ...anima_core.data.intake.archive import Incoming
from ...anima_core.data.intake.uploads import require_inside, store_uploads
from . import paths, returns
from .routes import add_route

_ELSEWHERE = "Uploads go only into ComfyUI's input folder. Clear the dataset's path, or type a new folder's name there."
_GIVEN_UP_SECONDS = 300

_unfinished: dict[Path, float] = {}
"""The folders that more files are to come to, each with the time of the last word from the browser."""


def _being_filled() -> list[Path]:
    return [folder for folder, heard in list(_unfinished.items()) if time.monotonic() - heard < _GIVEN_UP_SECONDS]


def require_uploaded(path: Path) -> None:
    for folder in _being_filled():
        require(
            not (folder.is_relative_to(path) or path.is_relative_to(folder)),
            f"The upload to input/{folder.relative_to(paths.input_folder()).as_posix()} is not done. Press Run when "
            "the dataset node says so. If it was cut off, drop the same files again.",
        )


def _folder(path: str, suggested: str) -> Path:
    """The folder that a dataset's path names. For an empty path it is a new one."""
    root = paths.input_folder()
    if not path.strip():
        names = numbered(root, re.sub(r"[^\w-]+", "_", suggested).strip("_")[:40] or "dataset", "")
        return next(folder for folder in names if not os.path.lexists(folder) and folder not in _being_filled())
    try:
        inside = paths.approved(clean_path(path)).relative_to(root)
    except (AnimaError, ValueError):
        raise AnimaError(_ELSEWHERE) from None
    require(bool(inside.parts), _ELSEWHERE)
    folder = require_inside(root, inside.as_posix(), "The dataset's path")
    require(not os.path.isfile(folder), f"{inside} is a file. Clear the dataset's path, or name a folder there.")
    return folder


def _rewound(file: IO[bytes]) -> Any:
    file.seek(0)
    return nullcontext(file)


async def _receive(request: Any, folder: Path) -> dict[str, Any]:
    """A form with the fields `file`, and `names`: a JSON list of their paths, which file names cannot hold."""
    most_bytes = round(args.max_upload_size * 2**20)
    try:
        form = await request.post()
        files, names = [field.file for field in form.getall("file", [])], json.loads(form["names"])
        given = [
            Incoming(str(name), file.seek(0, os.SEEK_END), partial(_rewound, file))
            for name, file in zip(names, files, strict=True)
        ]
    except web.HTTPRequestEntityTooLarge:
        raise AnimaError(
            f"That is more than the {args.max_upload_size:g} MB that this ComfyUI takes at once. Drop the folder in "
            "place of its zip, or start ComfyUI with a larger --max-upload-size."
        ) from None
    except (KeyError, ValueError, TypeError, AttributeError):
        raise AnimaError("An upload needs the form fields file and names, with one name for each file.") from None
    receipt = await asyncio.to_thread(store_uploads, folder, given, most_bytes)
    return vars(receipt) | {"path": folder.relative_to(paths.input_folder()).as_posix()}


async def _upload(request: Any) -> dict[str, Any]:
    """While the query's `left` is above 0, more requests follow, and the folder is no dataset yet."""
    folder = _folder(request.query.get("path", ""), request.query.get("suggested", ""))
    _unfinished[folder] = math.inf
    try:
        return await _receive(request, folder)
    finally:
        _unfinished[folder] = -math.inf if request.query.get("left", "0") == "0" else time.monotonic()


def add_routes() -> None:
    add_route("POST", "upload", _upload)
    returns.add_routes()
