"""What a published LoRA says about its base model."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple


class ModelCard(NamedTuple):
    title: str
    repository: str = ""
    """On the Hugging Face hub."""
    license: str = ""
    """Hugging Face's id for it, or its name if it has a `license_link`."""
    license_link: str = ""
    terms: str = ""
    """What that licence means for a LoRA, in Markdown."""
    pipeline_tag: str = "text-to-image"
    clip_type: str = ""
    """The `type` of ComfyUI's Load CLIP. Samples are drawn only if it is set, since KSampler must reproduce them."""
    license_file: str = ""
    """The licence's path in `repository`, if a copy and its attribution notice must go with a LoRA."""
    derivative_notice: str = ""
    """What that licence makes the author of a LoRA state beside its notice, in plain text."""
    advice: str = ""
    """How to load this LoRA, if that is unusual, in Markdown."""
    metadata: Mapping[str, str] = MappingProxyType({})
    """Replaces entries of the family's `adapter_metadata` in the published file."""
