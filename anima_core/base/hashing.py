"""Stable names and seeds for plain values."""

from __future__ import annotations

import hashlib
import json


def key_of(*parts: object) -> str:
    """Hash JSON-like values, with the same result on every machine."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def seed_of(*parts: object) -> int:
    """Derive a seed for one purpose, so that no random choice depends on how many others came before it."""
    return int(key_of(*parts)[:15], 16)
