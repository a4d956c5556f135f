"""Adding to the host's web server."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import IO, Any

import pydantic
from aiohttp import web
from server import PromptServer

from ...anima_core import AnimaError
from ...anima_core.base.messages import with_forms

_TRANSLATES = "Anima-Messages"
"""The header of a page that is not in English."""
_OBJECT = pydantic.TypeAdapter(dict[str, Any])
_NAMES = pydantic.TypeAdapter(list[str])


async def json_object(request: Any) -> dict[str, Any]:
    """Read a JSON body. Other sites' pages cannot send this content type without the host's consent."""
    with suppress(pydantic.ValidationError):
        if request.content_type == "application/json":
            return _OBJECT.validate_json(await request.read())
    raise AnimaError("The request must be a JSON object, in valid Unicode and not deeply nested.")


async def form_files(request: Any, what: str) -> list[tuple[str, IO[bytes]]]:
    """Read a form with the fields `file`, and `names`: a JSON list of their paths, which file names cannot hold."""
    try:
        form = await request.post()
        names = _NAMES.validate_json(form["names"])
        return list(zip(names, (field.file for field in form.getall("file", [])), strict=True))
    except (LookupError, ValueError, AttributeError):
        raise AnimaError(f"{what} needs the form fields file and names, with one name for each file.") from None


def add_route(method: str, name: str, handler: Callable[[Any], Awaitable[object]]) -> None:
    """The handler returns JSON. A user's error is answered with status 400 and `{"error": message}`."""

    async def answer(request: Any) -> Any:
        status = 200
        try:
            result = await handler(request)
        except AnimaError as error:
            result = {"error": str(error)}
            status = 400
        return web.json_response(with_forms(result) if _TRANSLATES in request.headers else result, status=status)

    PromptServer.instance.routes.route(method, f"/anima_nodes/{name}")(answer)
