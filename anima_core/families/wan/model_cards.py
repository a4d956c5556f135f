"""Which Wan a LoRA is for. Wan 2.1's 14B and Wan 2.2's two experts have the same layers, so its metadata must tell."""

from __future__ import annotations

import re
from collections.abc import Mapping

from ...weights.metadata import BOUNDARY_KEY, MAX_TIMESTEP_KEY, MIN_TIMESTEP_KEY, MODEL_KEY
from ..model_card import ModelCard
from .config import PUBLISHED_SIZES

_ARCHITECTURE_KEY = "modelspec.architecture"
_BOUNDARY = re.compile(r"(875|900)(\.0)?")
_ON_BOTH = "It is for both experts: give the high-noise and the low-noise model a loader each."
_ON_ONE = "It is for the {}-noise expert. Load it on that model only."


def _card(title: str, architecture: str, advice: str = "") -> ModelCard:
    metadata = {_ARCHITECTURE_KEY: f"{architecture}/lora"}
    if architecture.startswith("wan2.2"):
        metadata["modelspec.implementation"] = "https://github.com/Wan-Video/Wan2.2"
    terms = f"{title} is under the Apache License 2.0."
    return ModelCard(
        title, license="apache-2.0", terms=terms, pipeline_tag="text-to-video", advice=advice, metadata=metadata
    )


def _expert_advice(metadata: Mapping[str, str]) -> str:
    """Say which experts it was trained on, if anything shows that."""
    if metadata.get(BOUNDARY_KEY, "None") != "None":
        return _ON_BOTH
    if named := re.search(r"(high|low)[_ -]?noise", metadata.get(MODEL_KEY, "").lower()):
        return _ON_ONE.format(named[1])
    if _BOUNDARY.fullmatch(metadata.get(MIN_TIMESTEP_KEY, "")):
        return _ON_ONE.format("high")
    if _BOUNDARY.fullmatch(metadata.get(MAX_TIMESTEP_KEY, "")):
        return _ON_ONE.format("low")
    return ""


def wan_card(metadata: Mapping[str, str], shapes: Mapping[str, tuple[int, ...]]) -> ModelCard:
    """It names no version unless the layers or the metadata show one. Our own trainer writes `wan2.1` for A14B too."""
    sizes = {PUBLISHED_SIZES.get(shape[0]) for path, shape in shapes.items() if "_attn." in path}
    model = " ".join(metadata.get(key, "") for key in (MODEL_KEY, "ss_base_model_version")).lower()
    architecture = metadata.get(_ARCHITECTURE_KEY, "").lower()
    has_image_layers = any("k_img" in path for path in shapes)
    if "5B" in sizes or "ti2v" in model or "ti2v" in architecture:
        return _card("Wan 2.2 TI2V-5B", "wan2.2-ti2v-5b")
    advice = _expert_advice(metadata)
    if "1.3B" in sizes or has_image_layers or re.search(r"wan.?2[._]?1", model):
        card = _card("Wan 2.1", "wan2.1")
    elif advice or re.search(r"wan.?2[._]?2|a14b", f"{model} {architecture}"):
        card = _card("Wan 2.2 A14B", "wan2.2", advice)
    else:
        card = _card("Wan", "wan")
    return card._replace(pipeline_tag="image-to-video") if has_image_layers or "i2v" in model else card
