"""What a published LoRA says about its base model."""

from __future__ import annotations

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
