"""How a run's checkpoints are scored."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

from ..base.settings import Settings, Widget, setting
from ..base.subjects import SUBJECT_KINDS
from ..base.values import AUTO, lines
from ..pipeline.prompts import LONGEST_SIDE, MAX_STEPS, Prompt


@dataclass(frozen=True)
class EvaluationSettings(Settings):
    """Scoring checkpoints by the images that they draw."""

    prompts: tuple[str, ...] = setting((), key="evaluation_prompts", parse=lines, affects_result=False)
    """Replaces the built-in prompts. Lines with `[trigger]` or a trigger word measure likeness, and the others drift. A
    run file lists them, or names the file that has one on each line."""
    images: int = setting(8, key="evaluation_images", ge=2, le=64, affects_result=False)
    """Images for each checkpoint and kind of prompt: a trigger in new settings, its captions, and no trigger. More
    give steadier scores."""
    size: int | None = setting(
        None, key="evaluation_size", gt=0, le=LONGEST_SIDE, widget=Widget(step=16), affects_result=False
    )
    """The side of the square images. 0 is the dataset's resolution, up to 512."""
    steps: int = setting(20, key="evaluation_steps", ge=1, le=MAX_STEPS, affects_result=False)
    """Sampling steps for each image."""
    cfg: float | None = setting(
        None, key="evaluation_cfg", gt=0, widget=Widget(max=100, step=0.1), affects_result=False
    )
    """The guidance scale. Set the one that you generate with. 0 is 4 for Anima, 5 for Wan, and 2 for the toy model."""
    seed: int = setting(0, key="evaluation_seed", ge=0, le=2**32 - 1, widget=Widget("noise_seed"), affects_result=False)
    """Fixes the images' noise, which is the same for every checkpoint."""
    encoder: Path | None = setting(
        None, key="evaluation_encoder", is_input=True, widget=Widget(custom=True), affects_result=False
    )
    """A folder with a DINOv2 model's `config.json` and `model.safetensors`. By default, `facebook/dinov2-small` is
    downloaded on first use (88 MB)."""
    max_checkpoints: int = setting(
        12,
        key="evaluation_max_checkpoints",
        ge=1,
        le=1000,
        widget=Widget(node="the evaluation node"),
        affects_result=False,
    )
    """After training, sample at most this many checkpoints, evenly spaced. Those that have scores count besides."""
    during_training: bool = setting(
        False, key="evaluate_during_training", widget=Widget(default=True), affects_result=False
    )
    """Score each checkpoint when it is saved, and the result. The recommended checkpoint is never deleted."""
    patience: int | None = setting(None, key="evaluation_patience", gt=0, widget=Widget(max=100), affects_result=False)
    """Finish the run once likeness has not risen for this many checkpoints in a row. It turns scoring during training
    on. 0 trains to the end."""
    kind: str = setting(AUTO, key="evaluation_kind", choices=(AUTO, *SUBJECT_KINDS), affects_result=False)
    """What the LoRA is of, which decides what likeness looks at. A concept is a pose, a layout or a thing that many
    subjects can have. `auto` is a character if the dataset has a trigger word, and otherwise a style."""
    screening_images: int | None = setting(None, key="evaluation_screening_images", gt=0, le=64, affects_result=False)
    """Give each checkpoint only this many at first. Evaluating the run then gives the rest to those that may be the
    best. 0 gives every checkpoint all."""
    choose_strength: bool = setting(False, key="evaluation_choose_strength", affects_result=False)
    """After training, try the best checkpoint weaker or stronger. If that is better, it is saved so and recommended."""
    use_tagger: bool = setting(True, key="evaluation_use_tagger", affects_result=False)
    """For Anima, check with the tagger that poses and outfits follow the prompts. It is downloaded once (0.4 GB)."""
    cfg_share: float = setting(1.0, key="evaluation_cfg_share", gt=0, le=1, affects_result=False)
    """Apply CFG on this share of the steps, from the first. The others take half the time."""
    second_order: bool = setting(False, key="evaluation_second_order", affects_result=False)
    """Sample with UniPC, which needs fewer steps than Euler's method."""

    @property
    def in_training(self) -> bool:
        return self.during_training or bool(self.patience)


@dataclass(frozen=True)
class FastSampling(Settings):
    """A few-step LoRA, such as the turbo LoRA, for previews and scoring. Training never sees it."""

    lora: Path | None = setting(
        None, key="preview_lora", is_input=True, widget=Widget("lora_name", custom=True), affects_result=False
    )
    """The LoRA that previews and scoring draw with."""
    strength: float = setting(1.0, key="preview_lora_strength", widget=Widget(min=-10, max=10), affects_result=False)
    """Its strength."""
    steps: int = setting(8, key="preview_lora_steps", ge=1, le=MAX_STEPS, affects_result=False)
    """The sampling steps with it, in place of each prompt's and of `evaluation_steps`."""
    cfg: float = setting(1.0, key="preview_lora_cfg", gt=0, widget=Widget(max=100, step=0.1), affects_result=False)
    """The guidance scale with it. At 1, a step takes half the time."""

    @property
    def is_in_use(self) -> bool:
        return self.lora is not None

    def prompt(self, prompt: Prompt) -> Prompt:
        return replace(prompt, sample_steps=self.steps, scale=self.cfg) if self.lora else prompt

    def scoring(self, settings: EvaluationSettings) -> EvaluationSettings:
        return replace(settings, steps=self.steps, cfg=self.cfg) if self.lora else settings
