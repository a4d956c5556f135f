"""The workflows that train something other than a plain LoRA: Qwen3's too, a slider, or a ControlNet-LLLite."""

from __future__ import annotations

from anima_core.interop.comfyui.graph import Graph

from . import naming
from .parts import CHARACTER_PROMPTS, NEGATIVE, QUALITY, Models, Training, add_models, start_with

_SLIDER_SUBJECTS = (
    "1girl, adult, portrait",
    "1boy, adult, portrait",
    "1girl, adult, full body, outdoors",
    "1boy, adult, upper body, indoors",
)
_RESUMES = "Press **Run**. After Pause, Cancel or a crash, Run resumes."


def train_text_encoder_lora() -> Graph:
    t = Training(
        "**A LoRA on Qwen3 too** ties a new word to its subject more firmly, and is easier to overtrain. Load it with "
        "a loader that takes the text encoder as well. It lands in `output/loras`.\n\n"
        "For quicker previews, choose the turbo LoRA in **Anima Fast Preview Settings**.",
        "my_character",
        CHARACTER_PROMPTS,
    )
    add = t.training_settings.add
    text = add("AnimaTextEncoderSettings", text_encoder=t.models.text_encoder, learning_rate=1e-5)[0]
    trained = t.train("AnimaTrainLoRA", {}, text_training=text, fast_previews=add("AnimaFastPreviewSettings")[0])
    t.compared(trained[3])
    return t.drawn(Models(trained[0], trained[4], t.models.vae))


def train_slider() -> Graph:
    graph, group = start_with(
        "**A slider** is a LoRA whose strength moves one attribute, in both directions. It needs no images. Each "
        "preview is a row from strength -2 to 2. The LoRA lands in `output/loras`.\n\n"
        "1. Type a **name** for the file.\n"
        "2. In **Anima Slider Settings**, type the words for both ends, and a few subjects.\n"
        f"3. {_RESUMES}"
    )
    name, models = naming.text(group, "Name", "smile_slider"), add_models(graph)
    subjects = "\n".join(f"safe, {subject}" for subject in _SLIDER_SUBJECTS)
    ends = {"positive": "smile, happy", "negative": "frown, sad", "prompts": subjects}
    slider = graph.group("Slider", 400).add("AnimaSliderSettings", text_encoder=models.text_encoder, **ends)[0]
    group, texts = graph.group("Cache, previews and checkpoints"), {"prompts": f"{QUALITY}, {_SLIDER_SUBJECTS[0]}"}
    settings = {
        "cache": group.add("AnimaCacheDataset", dataset=group.add("AnimaBlankDataset")[0], **models.encoders)[0],
        "previews": group.add("AnimaPreviewSettings", **models.encoders, **texts, negative=NEGATIVE, at_start=False)[0],
        "saving": group.add("AnimaSaveSettings", every=250)[0],
    }
    recipe = {"steps": 500, "rank": 8, "learning_rate": 2e-4}
    graph.group("Train", 640).add("AnimaTrainLoRA", model=models.model, name=name, slider=slider, **recipe, **settings)
    return graph


def train_control() -> Graph:
    graph, group = start_with(
        "**A ControlNet-LLLite** steers Anima by an image. This one learns to follow Canny edges, which it makes of "
        "your images. It needs a thousand or more, of varied subjects. Each preview shows the control beside the "
        "result.\n\n"
        "1. Type a **name** for the file.\n"
        "2. Drop your folder of images and `.txt` captions on **Anima Dataset**, or set its **path**.\n"
        f"3. {_RESUMES}\n\n"
        "It lands in `output/model_patches`. Use it with the stock diffusion model loader, **ModelPatchLoader**, "
        "**AnimaLLLiteApply**, and a **Canny** node at 0.2 and 0.4."
    )
    name, models = naming.text(group, "Name", "my_control"), add_models(graph)
    dataset, group = graph.group("Dataset", 400).add("AnimaDataset")[0], graph.group("Cache, previews and checkpoints")
    texts = {"prompts": QUALITY, "negative": NEGATIVE}
    settings = {
        "cache": group.add("AnimaCacheDataset", dataset=dataset, **models.encoders)[0],
        "previews": group.add("AnimaPreviewSettings", **models.encoders, **texts, every=500)[0],
        "saving": group.add("AnimaSaveSettings", every=1000)[0],
    }
    training, shifted = graph.group("Train", 640), {"timestep_sampling": "shift", "discrete_flow_shift": 3.0}
    noise = graph.group("Training settings", below=True).add("AnimaNoiseSettings", **shifted)[0]
    training.add("AnimaTrainLLLite", model=models.model, name=name, steps=10000, noise=noise, **settings)
    return graph
