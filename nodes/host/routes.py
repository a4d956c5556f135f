"""Adding to the host's web server."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import web
from server import PromptServer

from ...anima_core import AnimaError


def add_route(method: str, name: str, handler: Callable[[Any], Awaitable[object]]) -> None:
    """The handler returns JSON. A user's error is answered with status 400 and `{"error": message}`."""

    async def answer(request: Any) -> Any:
        try:
            return web.json_response(await handler(request))
        except AnimaError as error:
            return web.json_response({"error": str(error)}, status=400)

    PromptServer.instance.routes.route(method, f"/anima_nodes/{name}")(answer)
