"""Detects a ComfyUI that is too old for the pack. This file must import in any version."""

from __future__ import annotations

import importlib
import logging
from functools import cache, reduce
from typing import Any

TESTED = "0.29"
_NEEDS = {
    "comfy.model_base": "Anima",
    "comfy.supported_models": "Anima",
    "comfy.weight_adapter": "WeightAdapterBase",
    "comfy.model_patcher": "ModelPatcher.set_attachments",
    "comfy_api.latest": "ComfyExtension.on_load io.ControlAfterGenerate io.MatchType io.Schema.search_aliases",
    "comfy_execution.utils": "get_executing_context",
    "folder_paths": "get_system_user_directory",
}


def _attribute(owner: Any, name: str) -> Any:
    return getattr(owner, "__dataclass_fields__", {}).get(name) or getattr(owner, name)


@cache
def is_too_old() -> bool:
    """Check for the APIs that the pack needs, and log one error if any is missing."""
    for module, names in _NEEDS.items():
        for name in names.split():
            try:
                reduce(_attribute, name.split("."), importlib.import_module(module))
            except (ImportError, AttributeError):
                message = "Anima Nodes is not loaded: this ComfyUI is too old (no %s.%s). Update it to %s or later."
                logging.error(message, module, name, TESTED)
                return True
    return False
