"""Taking a run that was trained elsewhere from the browser. It comes in parts, as it exceeds the host's limit."""

from __future__ import annotations

import asyncio
import json
import shutil
import time
import uuid
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from aiohttp import web
from pydantic import BaseModel, Field, NonNegativeInt, ValidationError

from ...anima_core.base.callbacks import ignore
from ...anima_core.base.errors import AnimaError, require
from ...anima_core.base.files import new_work_folder, sweep, write_bytes
from ...anima_core.base.hashing import key_of
from ...anima_core.data.intake.archive import Incoming
from ...anima_core.data.intake.uploads import require_room
from ...anima_core.interop.run_file import read_run_file, write_run
from ...anima_core.jobs.export.exporting import Exported
from ...anima_core.jobs.export.listing import list_runs
from ...anima_core.jobs.export.returning import MAX_FILES, Destination, take_back_files, take_back_zip
from ...anima_core.runs.record import RunRecord
from ..host import paths
from ..host.origins import pruned
from ..host.results import EXPORTS, TRAINED, shadowing_file
from .common import add_route

_GIVEN_UP_SECONDS = 3600


class _Offer(BaseModel):
    title: str
    is_zip: bool
    files: list[tuple[str, NonNegativeInt]] = Field(min_length=1, max_length=MAX_FILES)
    """Names and sizes."""


@dataclass
class _Transfer:
    offer: _Offer
    folder: Path
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    wanted: dict[int, Incoming] = field(default_factory=dict)

    def part(self, number: int) -> Path:
        return self.folder / str(number)

    def received(self, number: int) -> int:
        return self.part(number).stat().st_size

    def files(self) -> list[Incoming]:
        return [
            Incoming(name, size, partial(open, self.folder / str(number), "rb"))
            for number, (name, size) in enumerate(self.offer.files)
        ]


_transfers: dict[str, _Transfer] = {}


def _scratch() -> Path:
    return paths.output_folder(EXPORTS) / ".arriving"


def _remembered(run_id: str) -> Path:
    """Where an exported run's workflow and run file stay at home. Those that came back could hold anything."""
    return paths.cache_folder().with_name("exported") / f"{key_of(run_id)}.json"


def remember_export(exported: Exported, origin: dict[str, Any]) -> None:
    record = exported.record
    text = json.dumps({"steps": record.planned_steps, "portable": record.portable, "origin": origin})
    write_bytes(_remembered(record.id), text.encode(), overwrite=False)
    write_run(_remembered(record.id), exported.run)


def _remembered_origin(record: RunRecord) -> dict[str, Any]:
    with suppress(OSError, ValueError, KeyError):
        stored = json.loads(_remembered(record.id).read_bytes())
        if (stored["steps"], stored["portable"]) == (record.planned_steps, record.portable):
            return pruned(stored["origin"])
    return {}


def _restore_run_files(record: RunRecord) -> None:
    """Give a run that was exported from here its run file and dataset file, for scoring and comparing it."""
    with suppress(AnimaError):
        run = read_run_file(_remembered(record.id).with_suffix(".run.toml"), ignore)
        write_run(record.result, run, write=record.write_text)


def _tidy() -> None:
    """Delete what a closed page or a killed host has left, and complete a run that was being moved into place."""
    for kind in (*paths.TRAINED_KINDS, EXPORTS):
        sweep(paths.output_folder(kind))
    sweep(_scratch())
    for folder in _scratch().glob("*"):
        with suppress(OSError):
            if time.time() - max(path.stat().st_mtime for path in (folder, *folder.iterdir())) > _GIVEN_UP_SECONDS:
                shutil.rmtree(folder)
    for transfer in list(_transfers.values()):
        if not transfer.folder.exists():
            _transfers.pop(transfer.id, None)


def _begin(body: bytes) -> dict[str, Any]:
    try:
        offer = _Offer.model_validate_json(body)
    except ValidationError:
        raise AnimaError(f"That needs a title, is_zip, and the names and sizes of 1 to {MAX_FILES} files.") from None
    _tidy()
    transfer = _Transfer(offer, new_work_folder(_scratch()))
    with ExitStack() as undo:
        undo.callback(shutil.rmtree, transfer.folder, ignore_errors=True)
        files = transfer.files()
        wanted = set(files[:1] if offer.is_zip else list_runs(files, offer.title).files())
        transfer.wanted = {number: file for number, file in enumerate(files) if file in wanted}
        require_room(_scratch(), [*wanted, *wanted])  # they are checked in a second copy
        for number in transfer.wanted:
            write_bytes(transfer.part(number), b"", overwrite=False)
        undo.pop_all()
    _transfers[transfer.id] = transfer
    return {"id": transfer.id, "wanted": list(transfer.wanted)}


def _transfer_of(request: Any) -> _Transfer:
    require(request.match_info["id"] in _transfers, "This upload is over, or ComfyUI has restarted. Drop it again.")
    return _transfers[request.match_info["id"]]


def _store(transfer: _Transfer, query: Any, data: bytes) -> None:
    number = next((number for number in transfer.wanted if str(number) == query.get("file")), None)
    if number is None:
        raise AnimaError("That file was not asked for.")
    file = transfer.wanted[number]
    have = transfer.received(number)
    start = int(query["at"]) if query.get("at", "")[:20].isdecimal() else -1
    require(0 <= start <= have and start + len(data) <= file.size, f"That part does not fit into {file.name}.")
    with transfer.part(number).open("r+b") as part:
        part.seek(start)
        part.write(data)


def _finish(transfer: _Transfer) -> dict[str, Any]:
    short = [file.name for number, file in transfer.wanted.items() if transfer.received(number) != file.size]
    require(not short, f"{next(iter(short), '')} has not arrived whole. Drop it again.")
    destination = Destination(
        paths.output_folder(""),
        transfer.folder,
        lambda result: bool(shadowing_file(result.parent.name, result)),
        _remembered_origin,
    )
    if transfer.offer.is_zip:
        returned = take_back_zip(transfer.wanted[0], destination)
    else:
        returned = take_back_files(transfer.files(), transfer.offer.title, destination)
    runs = []
    for run, is_new in returned.runs:
        assert run.record
        if run.record.origin and is_new:
            _restore_run_files(run.record)
        TRAINED.expire(run.record.name)
        runs.append({"kind": run.result.parent.name, "name": run.record.name, "run": run.name, "is_new": is_new})
    return {"runs": runs, "left_out": returned.left_out}


async def _in_thread(work: Any, *arguments: Any) -> Any:
    try:
        return await asyncio.to_thread(work, *arguments)
    except OSError as error:
        raise AnimaError(f"Cannot store the run in {_scratch().parent.parent}: {error.strerror}.") from error


async def _body(request: Any) -> bytes:
    try:
        return await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise AnimaError("That is more than this ComfyUI takes at once. Drop only the run's output folder.") from None


async def _on_begin(request: Any) -> dict[str, Any]:
    return await _in_thread(_begin, await _body(request))


async def _on_part(request: Any) -> None:
    await _in_thread(_store, _transfer_of(request), request.query, await _body(request))


async def _on_end(request: Any) -> dict[str, Any] | None:
    transfer = _transfers.pop(_transfer_of(request).id)
    try:
        return await _in_thread(_finish, transfer) if request.method == "POST" else None
    finally:
        await asyncio.to_thread(shutil.rmtree, transfer.folder, ignore_errors=True)


def add_routes() -> None:
    _tidy()
    add_route("POST", "returned", _on_begin)
    add_route("PUT", "returned/{id}", _on_part)
    add_route("POST", "returned/{id}", _on_end)
    add_route("DELETE", "returned/{id}", _on_end)
