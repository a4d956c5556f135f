"""A family's latent space."""

from __future__ import annotations

MAX_AREA = 6144**2
"""Of a bucket or a sample. The attention over so many tokens takes minutes for one step, on any GPU."""


FRAME_STEP = 4
"""A clip has one more frame than a multiple of this, since the VAE takes its first frame alone."""


def whole_clip(frames: int) -> int:
    """The longest clip that so many frames hold."""
    return (frames - 1) // FRAME_STEP * FRAME_STEP + 1
