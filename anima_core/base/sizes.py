"""Limits on the sizes of images and clips. Checking a dataset needs them before PyTorch or a model is loaded."""

MAX_AREA = 6144**2
"""The most pixels in a bucket or a sample. Attention over that many tokens takes minutes a step, on any GPU."""
FRAME_STEP = 4
"""The step between clip lengths while no model is known. With a model, it is its VAE's `time_factor`."""


def whole_clip(frames: int, step: int = FRAME_STEP) -> int:
    """Round a length down to `step * n + 1` frames, since a causal VAE encodes the first frame alone."""
    return (frames - 1) // step * step + 1
