"""Concept sliders: a LoRA that moves one attribute up at a positive strength, and down at a negative one."""

from __future__ import annotations

import random
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...base.errors import require
from ...base.settings import Settings, Widget, setting
from ...base.values import lines
from ...data.batches import Batch
from ...data.cache.building import CachedDataset
from ...data.cache.entries import LATENTS
from ...pipeline.denoiser import Denoiser
from ...runtime.transfer import send
from .base import Objective, require_few
from .flow import FlowLoss


@dataclass(frozen=True)
class Slider(Settings):
    """Trains the LoRA as a slider, from a pair of prompts or from pairs of images."""

    positive: str = setting("", key="slider_positive")
    """The words for the end that positive strengths move to, such as `smile, happy`."""
    negative: str = setting("", key="slider_negative")
    """The words for the other end, such as `frown, sad`."""
    prompts: tuple[str, ...] = setting((), key="slider_prompts", parse=lines)
    """Subjects to train on, one on each line. The words of each end are added to them. More kinds of subject make a
    slider that changes less else."""
    guidance: float = setting(3.0, key="slider_guidance", gt=0, widget=Widget(max=20, step=0.1))
    """How many times the difference between the two prompts a strength of 1 stands for."""
    sampling_steps: int = setting(3, key="slider_sampling_steps", ge=1, le=50)
    """The steps in which each training sample is drawn from noise, since there are no images."""
    pairs: bool = setting(False, key="slider_pairs")
    """Learn from images in place of prompts. The dataset is the positive end, and the images of the same names in
    `control_directory` are the negative end."""

    def __post_init__(self) -> None:
        self._check()
        require_few("slider_prompts", self.prompts)
        require(
            not (self.pairs and self.uses_prompts),
            "A slider learns from prompts or from pairs of images. Empty slider_positive and slider_negative, or turn "
            "slider_pairs off.",
        )
        require(
            not self.uses_prompts or self.positive.strip() != self.negative.strip(),
            "slider_positive and slider_negative are the same, so there is nothing to learn.",
        )

    @property
    def uses_prompts(self) -> bool:
        return bool(self.positive.strip() or self.negative.strip())

    @property
    def is_in_use(self) -> bool:
        return self.pairs or self.uses_prompts

    def idle_settings(self) -> list[str]:
        unread = () if self.uses_prompts else ("prompts", "guidance", "sampling_steps")
        return [name for name in unread if getattr(self, name) != getattr(Slider, name)]

    def triples(self) -> list[list[str]]:
        """Each subject's neutral, positive and negative prompt."""
        ends = "", self.positive.strip(), self.negative.strip()
        return [[", ".join(filter(None, (subject, end))) for end in ends] for subject in self.prompts or ("",)]


@dataclass(frozen=True)
class PromptSliderLoss(Objective):
    """At strength s, the neutral prompt should give the frozen velocity plus s times the two ends' difference.

    A batch of the dataset gives only its shape, noise and sigmas. Each batch trains one sign.
    """

    slider: Slider

    def batches_from(self, data: CachedDataset, batch: Batch) -> list[Batch]:
        entries = dict(data.extra_texts)
        triples = self.slider.triples()
        require(triples[0][1] in entries, "The slider's prompts are not cached. Call cache_for_run on the dataset.")
        chosen = [random.Random(f"subject {seed}").choice(triples) for seed in batch.seeds]
        texts = [data.read_text(entries[triple[part]]) for part in range(3) for triple in chosen]
        return [replace(batch, texts=texts, strength=random.Random(f"sign {batch.seeds}").choice((1, -1)), images=())]

    def losses(self, denoiser: Denoiser, batch: Batch) -> Tensor:
        x, sigma = (send(part, denoiser.device, torch.float32) for part in (batch.noise, batch.sigma))
        count = len(x)
        strength = batch.strength
        steps = self.slider.sampling_steps
        texts = [batch.texts[start : start + count] for start in range(0, 3 * count, count)]
        with torch.no_grad():
            condition = denoiser.condition(texts[0], strength=strength)
            stride = (1 - sigma) / steps
            for step in range(steps):  # with the LoRA on, so that it sees what it draws itself
                x = x - stride.view(-1, 1, 1, 1, 1) * denoiser.velocity(x, 1 - step * stride, condition, strength)
            neutral, positive, negative = (
                denoiser.velocity(x, sigma, denoiser.condition(part, strength=0), 0) for part in texts
            )
        velocity = denoiser.velocity(x, sigma, denoiser.condition(texts[0], strength=strength), strength)
        target = neutral + strength * self.slider.guidance * (positive - negative)
        return (velocity - target).square().flatten(1).mean(1)


@dataclass(frozen=True)
class PairSliderLoss(FlowLoss):
    """The flow loss of each image at strength 1, and with the same noise, of its partner at -1."""

    def batches_from(self, data: CachedDataset, batch: Batch) -> list[Batch]:
        partners = torch.stack([control[LATENTS] for control in batch.controls])
        own = replace(batch, controls=())
        return [own, replace(own, latents=partners, strength=-1, images=())]
