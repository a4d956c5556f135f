"""The workflows that ship with the pack."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from anima_core.demo import miniature
from anima_core.demo.install import DATASET_NAME
from anima_core.download import PUBLISHED, REPOSITORY

from .graph import Graph, Link, Node

NEGATIVE = "worst quality, low quality, blurry, jpeg artifacts"
PROMPT = "masterpiece, best quality, 1girl, silver hair, red scarf, standing on a snowy bridge at dusk"
MODELS_NOTE = "Put these into ComfyUI's `models` folder. They have a non-commercial licence.\n\n" + "\n".join(
    f"- [{file.path}](https://huggingface.co/{REPOSITORY}/resolve/main/split_files/{file.path})" for file in PUBLISHED
)


def _loader(graph: Graph, note: str, files: list[Path]) -> Node:
    graph.column("Models")
    loader = graph.add("AnimaLoader", None, 50, model=files[0].name, text_encoder=files[1].name, vae=files[2].name)
    graph.note(note, 230)
    return loader


def _published(graph: Graph, note: str) -> Node:
    return _loader(graph, f"{note}\n\n{MODELS_NOTE}", [Path(file.path) for file in PUBLISHED])


def _prompts(graph: Graph, loader: Node, positive: str, negative: str = NEGATIVE) -> dict[str, Link]:
    graph.column("Prompt")
    return {
        name: graph.add("Qwen3T5Encode", name.capitalize(), 110, text_encoder=loader[1], text=text)[0]
        for name, text in (("positive", positive), ("negative", negative))
    }


def _picture(graph: Graph, loader: Node, name: str, title: str = "Picture", /, **sampler: Any) -> None:
    graph.column(title)
    latent = graph.add("AnimaEulerSampler", **sampler)
    images = graph.add("WanVAEDecode", vae=loader[2], latent=latent[0])
    graph.add("SaveImage", None, 300, images=images[0], filename_prefix=name)


def _training(graph: Graph, loader: Node, dataset: dict[str, Any], previews: dict[str, Any], **training: Any) -> Node:
    graph.column("Dataset")
    found = graph.add("AnimaDataset", None, 420, **dataset)
    cache = graph.add("AnimaCacheDataset", None, 110, dataset=found[0], text_encoder=loader[1], vae=loader[2])
    graph.column("Previews")
    training["previews"] = graph.add(
        "AnimaPreviewSettings", None, 90, text_encoder=loader[1], vae=loader[2], **previews
    )[0]
    graph.column("Train")
    trained = graph.add("AnimaTrainLoRA", None, 330, model=loader[0], cache=cache[0], **training)
    graph.add("LossGraphNode", None, 230, loss=trained[2], filename_prefix="loss")
    return trained


def text_to_image() -> Graph:
    graph = Graph()
    loader = _published(graph, "Write a prompt and press Run.")
    prompts = _prompts(graph, loader, PROMPT)
    latent = graph.add("EmptyLatentImage", width=1024, height=1024)
    _picture(graph, loader, "anima", model=loader[0], latent=latent[0], **prompts)
    return graph


def image_to_image() -> Graph:
    graph = Graph()
    loader = _published(graph, "Choose a picture and describe it. A lower **denoise** keeps more of it.")
    graph.column("Source")
    image = graph.add("LoadImage", None, 280, image="example.png")
    latent = graph.add("WanVAEEncode", vae=loader[2], images=image[0])
    _picture(graph, loader, "anima", model=loader[0], latent=latent[0], denoise=0.6, **_prompts(graph, loader, PROMPT))
    return graph


def train_lora() -> Graph:
    graph = Graph()
    loader = _published(
        graph,
        "Put pictures, each with a `.txt` caption of the same name, into a folder in ComfyUI's `input` folder. "
        "Set the dataset's **path** and the LoRA's **name**, and press Run. The LoRA lands in `output/loras`. "
        "After Cancel or a crash, Run resumes it, and more **steps** extend it.",
    )
    prompt = "masterpiece, best quality, my_character, smiling, outdoors"
    previews = {"prompts": prompt, "negative": NEGATIVE}
    trained = _training(graph, loader, {"path": "my_character"}, previews, name="my_character")
    prompts = _prompts(graph, loader, prompt)
    latent = graph.add("EmptyLatentImage", width=1024, height=1024)
    _picture(graph, loader, "anima_lora", "Picture with the LoRA", model=trained[0], latent=latent[0], **prompts)
    return graph


def demo() -> Graph:
    graph = Graph()
    loader = _loader(
        graph,
        "This is a **toy model** that draws flat shapes at 64x64, such as `a blue star on a white background`. "
        "It has never seen a toadstool, and learns one here in a minute or two on a CPU.\n\n"
        "Its files and dataset come from `anima demo --comfyui <ComfyUI folder>`.",
        [miniature.MODEL, miniature.TEXT_ENCODER, miniature.VAE],
    )
    dataset = {"path": DATASET_NAME, "resolution": 64}
    previews = {"prompts": "a toadstool on a white background", "every": 50, "steps": 20, "cfg": 2.0}
    trained = _training(
        graph, loader, dataset, previews, name="toadstool", steps=600, learning_rate=0.001, rank=16, batch_size=8
    )
    shared: dict[str, Any] = _prompts(graph, loader, "a toadstool on a white background", "")
    shared |= {"latent": graph.add("EmptyLatentImage", width=64, height=64, batch_size=4)[0], "steps": 20, "cfg": 2.0}
    _picture(graph, loader, "demo_before", "Before", model=loader[0], **shared)
    _picture(graph, loader, "demo_after", "After", model=trained[0], **shared)
    return graph


TEMPLATES = {make.__name__: make for make in (text_to_image, image_to_image, train_lora, demo)}
