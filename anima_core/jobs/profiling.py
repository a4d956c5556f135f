"""What each part of a LoRA does: its images at other strengths, and its scores with each part switched off."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from ..base.callbacks import QUIET, Observer, StepCounter, ignore
from ..data.media.images import to_image
from ..data.sources.captions import TRIGGER_MARK
from ..data.sources.dataset import Dataset
from ..evaluation.grid import Heading, Row, labelled_grid
from ..evaluation.scoring.embedding import Features
from ..evaluation.scoring.measuring import measure
from ..evaluation.scoring.scores import CURVES, Scores
from ..evaluation.settings import EvaluationSettings, FastSampling
from ..methods.lora.files import fitted, open_adapter
from ..methods.lora.strengths import Strengths
from ..pipeline.models import Models
from ..pipeline.pipeline import Pipeline
from ..pipeline.prompts import Prompt
from ..runs.lora_file import LoraFile
from .evaluating import scorer_for

BLOCK_GROUPS = 4
LAYER_GROUPS = ("self_attn", "cross_attn", "mlp")
_WHOLE = "nothing"
_BASE = "all"


def block_groups(models: Models) -> list[str]:
    """Split the model's blocks into even groups, written as in a rule."""
    depth = len(models.family.blocks(models.skeleton))
    starts = sorted({depth * number // BLOCK_GROUPS for number in range(BLOCK_GROUPS + 1)})
    return [f"{start}-{end - 1}" if end - start > 1 else str(start) for start, end in pairwise(starts)]


def _parts_of(lora: Path, models: Models) -> list[str]:
    """List the groups of blocks and of layers that are a part of this LoRA, and not all of it."""
    family = models.family
    paths = fitted(open_adapter(lora, family, models.skeleton), family, models.skeleton, ignore).layers
    depth = len(family.blocks(models.skeleton))
    groups = [*block_groups(models), *dict.fromkeys(map(family.group_of, paths))]
    strengths = {group: Strengths(rules=f"{group}=0").for_layers(family, depth) for group in groups}
    return [group for group, strength_of in strengths.items() if len(set(map(strength_of, paths))) > 1]


class BlockProfile(NamedTuple):
    scores: dict[str, Scores]
    """By what is switched off: nothing, each part, and all."""
    images: int
    """How many it has drawn."""

    def as_json(self) -> dict[str, Any]:
        return {"rows": [{"off": off, **one.as_json()} for off, one in self.scores.items()], "images": self.images}

    def as_text(self) -> str:
        whole = self.scores[_WHOLE]
        lines = [f"{'switched off':<14}" + "".join(f"{name:>15}" for name in CURVES)]
        for off, scores in self.scores.items():
            values = [(getattr(scores, name), getattr(whole, name)) for name in CURVES]
            cells = (f"{own:.2f}" if off == _WHOLE else f"{own:.2f} ({own - usual:+.2f})" for own, usual in values)
            lines.append(f"{off:<14}" + "".join(f"{cell:>15}" for cell in cells))
        words = whole.in_words(self.scores[_BASE])
        return "\n".join([*lines, "", " ".join(f"{name.capitalize()}: {text}." for name, text in words.items())])


def profile(
    lora: Path, pipeline: Pipeline, dataset: Dataset, settings: EvaluationSettings, observer: Observer = QUIET
) -> BlockProfile:
    """Score any LoRA against some images of its subject, whole and with each part switched off, on the same seeds."""
    models = pipeline.models
    LoraFile(lora).require_likeness()
    rules = {_WHOLE: "", **{part: f"{part}=0" for part in _parts_of(lora, models)}}
    with models.encoding(pipeline.options.limit):
        scorer = scorer_for(models, dataset, settings, FastSampling(), pipeline.options.quantize, observer)
        models.encode_prompts(scorer.suite.prompts)
    suite = scorer.suite
    counter = StepCounter(observer, "Profiling", (len(rules) + 1) * sum(one.sample_steps for one in suite.prompts))

    def drawn(own: Pipeline) -> Features:
        return scorer.describe(map(to_image, own.draw(suite.prompts, counter)), suite.probes, observer).features

    references = scorer.describe(scorer.references(observer), (), observer).features
    base = drawn(pipeline)
    scores = {
        off: measure(suite, references, base, drawn(pipeline.with_result(lora, 1, rule))) for off, rule in rules.items()
    }
    scores[_BASE] = measure(suite, references, base, base)
    return BlockProfile(scores, len(scores) * len(suite.prompts))


def usual_prompts(models: Models) -> str:
    """Two lines with the trigger, and one without, which shows what the LoRA does to other prompts."""
    own = models.profile
    lines = [*(f"{TRIGGER_MARK}, {sample}" for sample in own.samples[:2]), own.unrelated[0]]
    return "\n".join(f"{own.style.rated(line)} --n {own.style.negative_for(line)}" for line in lines)


def draw_with(
    lora: Path, strengths: Strengths, pipeline: Pipeline, prompts: Sequence[Prompt], observer: Observer
) -> list[Image.Image]:
    counter = StepCounter(observer, "Sampling", sum(prompt.sample_steps for prompt in prompts))
    return list(map(to_image, pipeline.with_result(lora, strengths.overall, strengths.rules).draw(prompts, counter)))


def side_by_side(
    name: str, strengths: Strengths, prompts: Sequence[Prompt], *columns: Sequence[Image.Image]
) -> Image.Image:
    """`columns` are the original's images, and those at these strengths."""
    headings = [Heading("original"), Heading(f"× {strengths.overall:g}", strengths.rules)]
    rows = [Row(prompt.prompt, images) for prompt, *images in zip(prompts, *columns, strict=True)]
    return labelled_grid(name, headings, rows)
