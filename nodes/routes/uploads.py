"""Taking a dataset's files from the browser, into a folder inside the host's input folder."""

from __future__ import annotations

import asyncio
import os
import re
import threading
from contextlib import nullcontext, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import IO, Any

import pydantic
from aiohttp import web
from comfy.cli_args import args

from ...anima_core.base.errors import AnimaError, require
from ...anima_core.base.files import numbered
from ...anima_core.base.hashing import key_of
from ...anima_core.base.messages import say
from ...anima_core.base.values import clean_path
from ...anima_core.data.editing.history import History
from ...anima_core.data.intake.archive import Incoming
from ...anima_core.data.intake.image_sets import ImageSets
from ...anima_core.data.intake.uploads import Drop, Receipt, require_inside, store_uploads
from ...anima_core.jobs.stills import add_stills
from ..host import paths
from . import returns, unfinished
from .common import add_route, form_files

_ELSEWHERE = say(
    "Uploads go only into ComfyUI's input folder. Clear the dataset's path, or type a new folder's name there."
)
_storing = threading.Lock()


class _Query(pydantic.BaseModel):
    path: str = ""
    suggested: str = ""
    """The title of the drop, which names a new folder."""
    left: pydantic.NonNegativeInt = 0
    """While it is above 0, more requests follow, and the folder is no dataset yet."""
    id: str = ""
    content: str = ""
    choice: str = ""
    has_list: bool = False
    stills: bool = False
    """Whether to take stills from the videos and animations."""


def _in_input(folder: Path) -> str:
    return folder.relative_to(paths.input_folder()).as_posix()


def require_uploaded(path: Path) -> None:
    for folder in unfinished.folders_at(path):
        raise AnimaError(
            say(
                "The upload to input/{in_input} is not done. If it is still going, press Run when the dataset "
                "node says so. If it was cut off, drop the same files again, or press Use what arrived on a "
                "dataset node with that path.",
                in_input=_in_input(folder),
            )
        )


def _folder(path: str, suggested: str) -> Path:
    """The folder that a dataset's path names. For an empty path it is a new one."""
    root = paths.input_folder()
    if not path.strip():
        names = numbered(root, re.sub(r"[^\w-]+", "_", suggested).strip("_")[:40] or "dataset", "")
        return next(folder for folder in names if not os.path.lexists(folder) and not unfinished.folders_at(folder))
    try:
        inside = paths.approved(clean_path(path)).relative_to(root)
    except (AnimaError, ValueError):
        raise AnimaError(_ELSEWHERE) from None
    require(bool(inside.parts), _ELSEWHERE)
    folder = require_inside(root, inside.as_posix(), say("The dataset's path"))
    require(
        not os.path.isfile(folder),
        say("{inside} is a file. Clear the dataset's path, or name a folder there.", inside=inside),
    )
    return folder


def _rewound(file: IO[bytes]) -> Any:
    file.seek(0)
    return nullcontext(file)


async def _received(request: Any) -> list[Incoming]:
    try:
        files = await form_files(request, "An upload")
    except web.HTTPRequestEntityTooLarge:
        raise AnimaError(
            say(
                "That is more than the {max_upload_size:g} MB that this ComfyUI takes at once. Drop the "
                "folder in place of its zip, or start ComfyUI with a larger --max-upload-size.",
                max_upload_size=args.max_upload_size,
            )
        ) from None
    return [Incoming(name, file.seek(0, os.SEEK_END), partial(_rewound, file)) for name, file in files]


def _store(folder: Path, given: list[Incoming], query: _Query) -> Receipt:
    record = unfinished.records_folder() / f"{key_of(str(folder))}.json"
    with _storing:
        sets = ImageSets.load(record, folder)
        drop = Drop(query.id, query.suggested, sets, query.choice, query.has_list, is_batch=query.left > 0)
        try:
            return store_uploads(folder, given, round(args.max_upload_size * 2**20), drop)
        finally:
            sets.save(record)


async def _upload(request: Any) -> dict[str, Any]:
    try:
        query = _Query.model_validate(dict(request.query))
    except pydantic.ValidationError:
        raise AnimaError("In an upload's query, left must be a count, and has_list and stills true or false.") from None
    folder = _folder(query.path, query.suggested)
    upload = unfinished.Upload(folder=folder, id=query.id, title=query.suggested, content=query.content)
    unfinished.begin(upload)
    try:
        given = await _received(request)
        receipt = await asyncio.to_thread(_store, folder, given, query) if given else Receipt()
        videos = [folder / name for name in receipt.moving if query.stills]
        stills, failures = await asyncio.to_thread(add_stills, videos, History([folder])) if videos else (0, [])
    finally:
        if not query.left:
            unfinished.end(upload)
    choices = [asdict(choice) for choice in receipt.choices]
    return vars(receipt) | {"choices": choices, "path": _in_input(folder), "stills": stills, "failures": failures}


async def _list_unfinished(request: Any) -> list[str]:
    with suppress(AnimaError):  # a path that cannot be read has no uploads
        folders = unfinished.folders_at(paths.approved(clean_path(request.query.get("path", ""))))
        return sorted(set(map(_in_input, folders)))
    return []


async def _accept_unfinished(request: Any) -> None:
    unfinished.accept(paths.approved(clean_path(request.query.get("path", ""))))


def add_routes() -> None:
    add_route("POST", "upload", _upload)
    add_route("GET", "unfinished", _list_unfinished)
    add_route("DELETE", "unfinished", _accept_unfinished)
    returns.add_routes()
