"""Reading a node's schema, as ComfyUI's `/object_info` gives it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

Json = dict[str, Any]

WIDGET_TYPES = ("INT", "FLOAT", "STRING", "BOOLEAN", "COMBO")
_FILE_LISTS = ("model", "text_encoder", "vae", "llm_adapter", "lora_name", "start_from", "encoder", "captioner")


class Input(NamedTuple):
    name: str
    kind: str
    options: Json
    is_required: bool

    @property
    def lists_files(self) -> bool:
        return self.kind == "COMBO" and self.name in _FILE_LISTS

    @property
    def default(self) -> Any:
        return self.options.get("default", next(iter(self.options.get("options", ())), ""))


def inputs_of(schema: Json) -> Iterator[Input]:
    """List a node's inputs in the host's order. An old-style list of choices and a dynamic combo become a COMBO."""
    for part in ("required", "optional"):
        for name in schema["input_order"].get(part, ()):
            kind, *rest = schema["input"][part][name]
            options = rest[0] if rest else {}
            if isinstance(kind, list):
                kind, options = "COMBO", {**options, "options": kind}
            elif kind == "COMFY_DYNAMICCOMBO_V3":
                options = {**options, "options": [choice["key"] for choice in options["options"]]}
                kind = "COMBO"
            yield Input(name, kind, options, part == "required")
