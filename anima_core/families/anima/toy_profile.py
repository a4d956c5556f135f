"""The toy model's prompts and recipes. It knows five shapes, six colours and three backgrounds, and no tag."""

from __future__ import annotations

import itertools

from ...base.subjects import CHARACTER, CONCEPT, STYLE
from ..profile import Choice, Profile, Recipe, Steps
from ..prompt_style import PromptStyle

_SHAPES = ("circle", "square", "triangle", "star", "cross")
_COLOURS = ("red", "orange", "yellow", "green", "blue", "purple")
_BACKGROUNDS = ("white", "grey", "black")


def _drawings(turn: int) -> list[str]:
    """Each shape in each colour, on one of the backgrounds. Each turn has other backgrounds."""
    things = enumerate(itertools.product(_SHAPES, _COLOURS))
    return [
        f"a {colour} {shape} on a {_BACKGROUNDS[(n + n // len(_COLOURS) + turn) % 3]} background"
        for n, (shape, colour) in things
    ]


_TUNED = "Chosen on the quality benchmark's design tasks."
_SHARED = {
    "resolution": Choice(64, "The one size that it knows."),
    "network_dim": Choice(16, "Its layers are narrow."),
    "network_alpha": Choice(16, "As the rank."),
    "train_batch_size": Choice(4, "Its images are small."),
    "learning_rate": Choice("auto", "It states no range."),
    "lr_scheduler": Choice("constant", "Every checkpoint can be the last, and the run can go on."),
    "lr_warmup_steps": Choice(0.05, "As for Anima."),
    "ema_decay": Choice(0.98, "As for Anima."),
    "timestep_sampling": Choice("shift", _TUNED),
    "discrete_flow_shift": Choice(3, _TUNED),
    "preservation_weight": Choice(0.25, _TUNED),
    "evaluation_images": Choice(9, "Its images vary much, and cost little."),
    "evaluation_screening_images": Choice(3, "Enough to drop the worst."),
    "evaluation_steps": Choice(10, "Flat shapes need no more."),
}
_RECIPE = Recipe(Steps(25, 300, 300, "The quality benchmark's."), _SHARED)

TOY_PROFILE = Profile(
    PromptStyle(),
    recipes=dict.fromkeys((CHARACTER, STYLE, CONCEPT), _RECIPE),
    cfg=2.0,
    preserved=_drawings(1),
    preserves_captions=False,
    unrelated=[_drawings(2)[7 * n % 30] for n in range(30)],
    places={f"on a {name} background": f"{name} background" for name in _BACKGROUNDS},
    poses=(),
    outfits=(),
    samples=[f"on a {name} background" for name in _BACKGROUNDS],
)
