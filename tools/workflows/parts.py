"""What the templates share: their prompts, their models, and the groups of a workflow that trains."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from anima_core.families.anima.family import ANIMA
from anima_core.interop.comfyui.graph import Graph, Group, Link, Node

from . import naming
from .canvas import DOWNLOADS

MODEL, TEXT_ENCODER, VAE = DOWNLOADS
QUALITY = ANIMA.prompts.prefix
NEGATIVE = ANIMA.prompts.negative
PROMPT = f"{QUALITY}, 1girl, adult, silver hair, red scarf, standing on a snowy bridge at dusk"
CHARACTER_PROMPTS = (
    f"{QUALITY}, [trigger], smiling, outdoors",
    f"{QUALITY}, [trigger], in a spacesuit, from the side",
)
AUTO_RECIPE: dict[str, dict[str, Any]] = {
    "AnimaTrainLoRA": {"steps": 1500, "rank": 32, "batch_size": 1, "auto_learning_rate": True},
    "AnimaOptimizerSettings": {"ema_decay": 0.99, "beta2": 0.999, "warmup_steps": 75},
    "AnimaPreservationSettings": {"weight": 0.5},
    "AnimaSaveSettings": {"every": 150},
    "AnimaEvaluationSettings": {"patience": 0},
}
"""The widgets of `train_two_characters`, by node. Any that is left out has its node's default."""
MODELS = "**Models**, for ComfyUI's `models` folder (non-commercial licence):\n\n" + "\n".join(
    f"- [{file['directory']}/{name}]({file['url']})" for name, file in DOWNLOADS.items()
)
_STEPS = (
    f"1. {naming.STEP}\n"
    "2. Drop your folder of images and `.txt` captions on **Anima Dataset**, or set its **path**.\n"
    "3. Press **Run**. After Pause, Cancel or a crash, Run resumes."
)


class Models(NamedTuple):
    model: Link
    text_encoder: Link
    vae: Link

    @property
    def encoders(self) -> dict[str, Any]:
        return {"text_encoder": self.text_encoder, "vae": self.vae}


def add_models(graph: Graph, stock: bool = False) -> Models:
    group = graph.group("Models", 380, below=True)
    if stock:
        names = {
            "UNETLoader": {"unet_name": MODEL},
            "CLIPLoader": {"clip_name": TEXT_ENCODER},
            "VAELoader": {"vae_name": VAE},
        }
        models = Models(*(group.add(kind, **inputs)[0] for kind, inputs in names.items()))
    else:
        loader = group.add("AnimaLoader", model=MODEL, text_encoder=TEXT_ENCODER, vae=VAE)
        models = Models(loader[0], loader[1], loader[2])
    group.note(MODELS)
    return models


def start_with(note: str) -> tuple[Graph, Group]:
    graph = Graph()
    group = graph.group("Start here", 380)
    group.note(note)
    return graph, group


def add_sampler(
    graph: Graph, models: Models, prompts: Group, latent: Link, prompt: str | Link = PROMPT, **sampler: Any
) -> Graph:
    texts = {
        name: prompts.add("Qwen3T5Encode", name.capitalize(), text_encoder=models.text_encoder, text=text)[0]
        for name, text in (("positive", prompt), ("negative", NEGATIVE))
    }
    group = graph.group("Sample")
    sampled = group.add("AnimaEulerSampler", model=models.model, latent=latent, **texts, **sampler)
    images = group.add("WanVAEDecode", vae=models.vae, latent=sampled[0])
    graph.group("Image", 520).add("SaveImage", images=images[0], filename_prefix="anima")
    return graph


def add_comparison(graph: Graph, models: Models, **inputs: Any) -> Graph:
    grid = graph.group("Compare", 380).add("AnimaCompareCheckpoints", **models._asdict(), **inputs)
    graph.group("Choose a checkpoint", 760).add("SaveImage", images=grid[0], filename_prefix=grid[2])
    return graph


class Training:
    """The groups of a workflow that trains, for a template to fill."""

    def __init__(
        self,
        advice: str,
        name: str,
        prompts: Sequence[str],
        stock: bool = False,
        steps: str = _STEPS,
        characters: Sequence[str] = (),
        captions: bool = False,
    ) -> None:
        """Each of the `characters` gets a trigger word and a dataset node of its own."""
        self.graph, start = start_with(f"{advice}\n\n{steps}")
        self.name, self.prompts = naming.text(start, "Name", name), list[str | Link](prompts)
        trigger_titles = [f"{one.capitalize()} trigger word" for one in characters] or ["Trigger word"]
        self.triggers = [naming.trigger(start, title) for title in trigger_titles]
        self.models = add_models(self.graph, stock)
        titles = [f"{one.capitalize()} character" for one in characters] or ["Dataset"]
        self.datasets = [self.graph.group(title, 400) for title in titles]
        self.dataset_settings = self.graph.group("Dataset settings", 400, below=True)
        self.captions = self.graph.group("Missing captions", 380) if captions else None
        self.settings = self.graph.group("Cache, previews and checkpoints", below=captions)
        self.training = self.graph.group("Train", 640)
        self.training_settings = self.graph.group("Training settings", below=True)

    def texts(self, index: int) -> dict[str, Any]:
        return {"prompts": self.prompts[index], "negative": NEGATIVE, "trigger_word": self.triggers[0]}

    def train(self, kind: str, dataset: dict[str, Any], saving: dict[str, Any] | None = None, **inputs: Any) -> Node:
        encoders, chain = self.models.encoders, dict[str, Any]()
        for group, trigger in zip(self.datasets, self.triggers, strict=True):
            chain = {"dataset": group.add("AnimaDataset", trigger_word=trigger, **dataset, **chain)[0]}
        if self.captions:
            chain = {"dataset": self.captions.add("AnimaCaptionDataset", **chain)[0]}
        self.dataset = chain["dataset"]
        inputs["cache"] = self.settings.add("AnimaCacheDataset", **chain, **encoders)[0]
        inputs["previews"] = self.settings.add("AnimaPreviewSettings", **encoders, **self.texts(0))[0]
        inputs["saving"] = self.settings.add("AnimaSaveSettings", **{"every": 250} | (saving or {}))[0]
        return self.training.add(kind, model=self.models.model, name=self.name, **inputs)

    def compared(self, file_name: Link, **inputs: Any) -> Graph:
        return add_comparison(self.graph, self.models, run=file_name, **self.texts(1), **inputs)

    def drawn(self, models: Models) -> Graph:
        """End in one image of the trigger word."""
        group = self.graph.group("Prompt", 380)
        parts: dict[str, Any] = {"string_a": self.triggers[0], "string_b": f"{QUALITY}, smiling, outdoors"}
        prompt = group.add("StringConcatenate", "Trigger word and prompt", **parts, delimiter=", ")[0]
        latent = group.add("EmptyLatentImage", width=1024, height=1024)[0]
        return add_sampler(self.graph, models, group, latent, prompt)

    def automatic(self) -> Graph:
        """Train by `AUTO_RECIPE`, and end in the recommended LoRA, packed for sharing."""

        def recipe_node(kind: str, **inputs: Any) -> Link:
            return self.training_settings.add(kind, **AUTO_RECIPE[kind], **inputs)[0]

        settings = {
            "optimizer": recipe_node("AnimaOptimizerSettings"),
            "preservation": recipe_node("AnimaPreservationSettings", text_encoder=self.models.text_encoder),
            "evaluation": recipe_node("AnimaEvaluationSettings", **self.models.encoders),
        }
        saving, widgets = AUTO_RECIPE["AnimaSaveSettings"], AUTO_RECIPE["AnimaTrainLoRA"]
        trained = self.train("AnimaTrainLoRA", {}, saving, **widgets, **settings)
        inputs = {"run": trained[3], "dataset": self.dataset, "evaluation": settings["evaluation"]}
        models = self.models._asdict()
        best = self.graph.group("The recommended LoRA", 860).add("AnimaEvaluateCheckpoints", **models, **inputs)
        self.graph.group("Ready to share", 460).add("AnimaPublishLoRA", **models, lora_name=best[1])
        return self.graph
