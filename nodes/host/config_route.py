"""Taking dropped configs from the browser, and answering with their workflows. Nothing of them is kept."""

from __future__ import annotations

import asyncio
import json
from typing import Any

from aiohttp import web

from ...anima_core import AnimaError
from ..importing.drop import open_drop
from .routes import add_route


async def _config(request: Any) -> dict[str, Any]:
    """A form with the fields `file`, and `names`: a JSON list of their names."""
    try:
        form = await request.post()
        pairs = zip(json.loads(form["names"]), form.getall("file"), strict=True)
        files = [(str(name), field.file.read()) for name, field in pairs]
    except web.HTTPRequestEntityTooLarge:
        raise AnimaError("That is more than this ComfyUI takes at once. Drop only the config and its files.") from None
    except (KeyError, ValueError, TypeError, AttributeError):
        raise AnimaError("A config needs the form fields file and names, with one name for each file.") from None
    return await asyncio.to_thread(open_drop, files)


def add_routes() -> None:
    add_route("POST", "config", _config)
