"""Taking dropped configs from the browser, and answering with their workflows. Nothing of them is kept."""

from __future__ import annotations

import asyncio
from typing import Any

from aiohttp import web

from ...anima_core.base.errors import AnimaError, require
from ..importing.drop import open_drop
from .common import add_route, form_files


async def _config(request: Any) -> dict[str, Any]:
    try:
        files = [(name, file.read()) for name, file in await form_files(request, "A config")]
    except web.HTTPRequestEntityTooLarge:
        raise AnimaError("That is more than this ComfyUI takes at once. Drop only the config and its files.") from None
    require(bool(files), "No config file was sent.")
    return await asyncio.to_thread(open_drop, files)


def add_routes() -> None:
    add_route("POST", "config", _config)
