"""Texts that ComfyUI's page can show in another language. To Python, logs and files they are English strings."""

from __future__ import annotations

from collections.abc import Iterable
from string import Formatter
from typing import Any

_FORMATTER = Formatter()


class Message(str):
    form: Any
    """How it is made, as JSON: a plain text, a list of parts, or a `template` with its `values`."""

    def __new__(cls, text: str, form: Any = None) -> Message:
        message = super().__new__(cls, text)
        message.form = form or form_of(text)
        return message

    def __str__(self) -> str:
        """An exception's `str` then keeps its form."""
        return self

    def __add__(self, other: str) -> str:  # type: ignore[override]
        return joined("", (self, other))

    def __radd__(self, other: str) -> str:
        return joined("", (other, self))


def form_of(text: str) -> Any:
    return text.form if isinstance(text, Message) else text


def say(template: str, /, **values: object) -> str:
    """Like `str.format`. The template names the kind of message in `locales`, so it must be a literal."""
    forms = {}
    for _, name, spec, conversion in _FORMATTER.parse(template):
        if name:
            value = _FORMATTER.convert_field(values[name], conversion)
            forms[name] = format(value, spec) if spec else form_of(str(value))
    return Message(template.format_map(values), {"template": template, "values": forms})


def joined(separator: str, parts: Iterable[str]) -> str:
    """Like `str.join`, which would lose the forms."""
    parts = list(parts)
    forms = [form for part in parts for form in (form_of(separator), form_of(part))][1:]
    return Message(separator.join(parts), forms)


def with_forms(value: Any) -> Any:
    """Replace each message in some JSON by its form."""
    if isinstance(value, Message):
        return {"anima_message": value.form}
    if isinstance(value, list | tuple):
        return list(map(with_forms, value))
    if not isinstance(value, dict):
        return value
    if any(isinstance(key, Message) for key in value):
        return {"anima_entries": with_forms(list(value.items()))}
    return {key: with_forms(own) for key, own in value.items()}
