"""An adapter file's own metadata."""

from __future__ import annotations

from collections.abc import Mapping

from ...weights.metadata import HASH_KEY
from .settings import LoraSettings


def network_module(settings: LoraSettings) -> str | None:
    """The `network_module` that sd-scripts uses for this kind of adapter, or None for the family's default."""
    return "lycoris.kohya" if settings.kind != "lora" or settings.dora else None


def lora_metadata(family_metadata: Mapping[str, str], settings: LoraSettings, payload_hash: str) -> dict[str, str]:
    module = network_module(settings)
    return {
        **family_metadata,
        **({"ss_network_module": module} if module else {}),
        "ss_network_dim": str(settings.rank),
        "ss_network_alpha": f"{settings.alpha:g}",
        HASH_KEY: payload_hash,
    }
