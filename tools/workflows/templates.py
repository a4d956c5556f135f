"""The workflows that ship with the pack. In those that train, a newcomer sets a folder, a name and a trigger word."""

from __future__ import annotations

from typing import Any

from anima_core.interop.comfyui.graph import Graph

from . import naming
from .extension_templates import train_control, train_slider, train_text_encoder_lora
from .parts import (
    CHARACTER_PROMPTS,
    MODEL,
    MODELS,
    NEGATIVE,
    PROMPT,
    QUALITY,
    TEXT_ENCODER,
    VAE,
    Models,
    Training,
    add_comparison,
    add_models,
    add_sampler,
    start_with,
)
from .sweep_template import ADVICE, add_sweep
from .video_templates import train_wan_22_5b, train_wan_22_experts, train_wan_image_to_video, train_wan_text_to_video

_STYLE_PROMPTS = (
    f"{QUALITY}, [trigger], 1girl, adult, reading in a cafe",
    f"{QUALITY}, [trigger], a lighthouse in a storm",
)
_AUTO_PROMPT = f"{QUALITY}, [trigger], outdoors"
_REVIEW = (
    "3. Press **Run**. If it writes captions, it stops for you to check them in the editor.\n"
    "4. Press **Run** again to train. After Pause, Cancel or a crash, Run resumes."
)


def text_to_image() -> Graph:
    graph, _ = start_with(
        "Write a prompt, and press **Run**.\n\n"
        "To use a LoRA, put **Apply Anima LoRA** between the loader's model and the sampler."
    )
    models, prompts = add_models(graph), graph.group("Prompt", 380)
    return add_sampler(graph, models, prompts, prompts.add("EmptyLatentImage", width=1024, height=1024)[0])


def image_to_image() -> Graph:
    graph, _ = start_with(
        "Choose an image of about a megapixel, describe it, and press **Run**. A lower **denoise** keeps more of it."
    )
    models, source = add_models(graph), graph.group("Source")
    latent = source.add("WanVAEEncode", vae=models.vae, images=source.add("LoadImage", image="example.png")[0])
    return add_sampler(graph, models, graph.group("Prompt", 380), latent[0], denoise=0.6)


def check_dataset() -> Graph:
    graph, _ = start_with(
        "Drop your folder of images and `.txt` captions on **Anima Dataset**, or set its **path**. Press **Run**.\n\n"
        "The report names each problem, and the sheet shows the images as they will be cropped. Training with the "
        "same dataset settings then starts from the cache.\n\n"
        "To check without any model, bypass the loader and the cache node."
    )
    models = add_models(graph)
    dataset = graph.group("Check", 420).add("AnimaDataset")
    graph.group("Contact sheet", 640).add("PreviewImage", images=dataset[2])
    graph.group("Cache").add("AnimaCacheDataset", dataset=dataset[0], **models.encoders)
    return graph


def train_auto() -> Graph:
    graph, start = start_with(
        "1. Drop your folder of images on **Make Anima LoRA**. It needs no captions.\n"
        "2. Choose its **kind**, and type a **trigger_word** that means nothing else. A style may have none.\n"
        "3. Press **Run**. After Pause, Cancel or a crash, Run resumes.\n\n"
        "It captions, trains, chooses the best checkpoint, and ends in a zip to download. On first use it fetches "
        f"models that caption and score (up to 1 GB).\n\n{MODELS}"
    )
    loader = start.add("AnimaLoader", model=MODEL, text_encoder=TEXT_ENCODER, vae=VAE)
    graph.group("Your LoRA", 900).add("AnimaAutoLoRA", model=loader[0], text_encoder=loader[1], vae=loader[2])
    return graph


def train_two_characters() -> Graph:
    t = Training(
        "**Two characters in one LoRA.** Each needs a folder of its own, with about as many images as the other, and "
        "only that character in them. It writes missing captions, measures its learning rate, scores the likeness of "
        "each, and packs the recommended checkpoint.",
        "my_characters",
        (),
        characters=("first", "second"),
        steps="1. Type a **name** for the file, and two **trigger words** that are unlike each other.\n"
        "2. Drop each folder of images on its character's node, or set its **path**.\n"
        f"{_REVIEW}",
        captions=True,
    )
    lines = "\n".join(_AUTO_PROMPT.replace("[trigger]", mark) for mark in ("[trigger]", "[second]"))
    both = t.settings.add("StringReplace", "Preview prompts", string=lines, find="[second]", replace=t.triggers[1])
    t.prompts = [both[0]]
    return t.automatic()


def train_lora() -> Graph:
    t = Training(
        "**A character** needs 20 to 60 varied images. Caption all that should stay changeable, and leave out what "
        "makes the character. The LoRA lands in `output/loras`.",
        "my_character",
        CHARACTER_PROMPTS,
    )
    captions = t.dataset_settings.add("AnimaCaptionSettings", shuffle=True)[0]
    return t.compared(t.train("AnimaTrainLoRA", {"captions": captions})[3])


def train_style_lora() -> Graph:
    t = Training(
        "**A style** needs 50 to 300 images of varied subjects. Caption the content, and say nothing about the "
        "style. If images hold text, turn **flip** off. The LoRA lands in `output/loras`.",
        "my_style",
        _STYLE_PROMPTS,
    )
    pictures = t.dataset_settings.add("AnimaPictureSettings", flip=True)[0]
    dataset = {"pictures": pictures, "caption_dropout": 0.1, "validation_split": 0.1}
    optimizer = t.training_settings.add("AnimaOptimizerSettings", ema_decay=0.99)[0]
    return t.compared(t.train("AnimaTrainLoRA", dataset, steps=2000, batch_size=2, optimizer=optimizer)[3])


def train_low_memory() -> Graph:
    t = Training(
        "**For GPUs with 6 GB.** Every run fits itself to the VRAM. This one also holds the model in 8 bits and trains "
        "at 768 pixels, which needs less gradient checkpointing. The LoRA lands in `output/loras`.",
        "my_character",
        CHARACTER_PROMPTS,
    )
    memory = t.training_settings.add("AnimaMemorySettings", quantize="int8", auto_compile=True)[0]
    return t.compared(t.train("AnimaTrainLoRA", {"resolution": 768}, memory=memory)[3], width=768, height=768)


def fine_tune() -> Graph:
    t = Training(
        "**A full fine-tune** is for thousands of images, and a GPU with bf16. For a character or a style, a LoRA "
        "is the better choice. Each checkpoint takes 4 GB in `output/diffusion_models`.",
        "my_model",
        _STYLE_PROMPTS,
    )
    optimizer = t.training_settings.add(
        "AnimaOptimizerSettings", optimizer="Adafactor", max_grad_norm=0, warmup_steps=100
    )
    memory = t.training_settings.add("AnimaMemorySettings", fused_backward_pass=True)
    dataset, saving = {"caption_dropout": 0.1, "validation_split": 0.02}, {"every": 1000, "keep_last": 2}
    return t.compared(
        t.train("AnimaFineTune", dataset, saving, steps=5000, optimizer=optimizer[0], memory=memory[0])[2]
    )


def train_with_stock_nodes() -> Graph:
    t = Training(
        "**Stock loaders and KSampler** work on either side of the training. The trainer's **model** output has the "
        "new LoRA, which also lands in `output/loras`.",
        "my_character",
        CHARACTER_PROMPTS,
        stock=True,
    )
    trained, prompts, clip = t.train("AnimaTrainLoRA", {}), t.graph.group("Prompt"), t.models.text_encoder
    prompt = prompts.add(
        "StringConcatenate",
        "Trigger word and prompt",
        string_a=t.triggers[0],
        string_b=f"{QUALITY}, smiling, outdoors",
        delimiter=", ",
    )
    inputs: dict[str, Any] = {
        "positive": prompts.add("CLIPTextEncode", "Positive", clip=clip, text=prompt[0])[0],
        "negative": prompts.add("CLIPTextEncode", "Negative", clip=clip, text=NEGATIVE)[0],
        "latent_image": prompts.add("EmptyLatentImage", width=1024, height=1024)[0],
    }
    group = t.graph.group("Image with the LoRA", 480)
    latent = group.add(
        "KSampler", model=trained[0], steps=30, cfg=4.0, sampler_name="euler", scheduler="simple", **inputs
    )
    images = group.add("VAEDecode", samples=latent[0], vae=t.models.vae)
    group.add("SaveImage", images=images[0], filename_prefix="anima_lora")
    return t.graph


def sweep() -> Graph:
    return add_sweep(Training(ADVICE, "my_character", ["\n".join((*CHARACTER_PROMPTS, PROMPT))]))


def compare_checkpoints() -> Graph:
    graph, start = start_with(
        "Type the **name** that you trained under and its **trigger word**, and press **Run**.\n\n"
        "Take the earliest checkpoint that shows what you taught, and still follows the prompt. The report under the "
        "settings names each column's file."
    )
    name, trigger = naming.name_and_trigger(start, "my_character")
    texts = {"prompts": "\n".join(CHARACTER_PROMPTS), "negative": NEGATIVE, "trigger_word": trigger}
    return add_comparison(graph, add_models(graph), run=name, strengths="0.7, 1", checkpoints=4, **texts)


def demo() -> Graph:
    graph, start = start_with(
        "Press **Run**. Nothing needs downloading.\n\n"
        "This **toy model** draws flat shapes at 64x64. It has never seen a toadstool, and learns one here in a minute "
        "or two on a CPU. Its images say nothing about the real Anima's.\n\n"
        "Watch the training node, and try its buttons. To train it again, give it another **name**."
    )
    toy = start.add("AnimaToyModel")
    models = Models(toy[0], toy[1], toy[2])
    found = graph.group("Dataset", 400).add("AnimaDataset", path=toy[3], resolution=64, validation_split=0.15)
    prompts = [f"a toadstool on a {colour} background" for colour in ("white", "black", "grey")]
    drawing: dict[str, Any] = {
        "prompts": "\n".join([*prompts, "a blue star on a white background"]),
        "steps": 20,
        "cfg": 2.0,
    }
    group = graph.group("Cache, previews and checkpoints")
    settings = {
        "cache": group.add("AnimaCacheDataset", dataset=found[0], **models.encoders)[0],
        "previews": group.add("AnimaPreviewSettings", **models.encoders, **drawing, every=150)[0],
        "saving": group.add("AnimaSaveSettings", every=150)[0],
    }
    training = graph.group("Train", 640)
    group = graph.group("Training settings", below=True)
    settings["validation"] = group.add("AnimaValidationSettings", every=25, unit="steps")[0]
    settings["optimizer"] = group.add("AnimaOptimizerSettings", schedule="cosine", warmup_steps=20)[0]
    recipe = {"name": "toadstool", "steps": 600, "learning_rate": 0.004, "rank": 16, "batch_size": 8}
    trained = training.add("AnimaTrainLoRA", model=models.model, **recipe, **settings)
    return add_comparison(graph, models, run=trained[3], **drawing, width=64, height=64, checkpoints=4)


def doctor() -> Graph:
    graph, _ = start_with(
        "Press **Run**. Nothing needs downloading, and it takes about two minutes.\n\n"
        "It trains a few steps on random weights, and checks the results, the VRAM and the speed. If a check fails, "
        "copy the report into a bug report. It holds no user name or path.\n\n"
        "To check your **model files** too, choose all three on the node. It then generates an image."
    )
    report = graph.group("Check this machine", 720).add("AnimaDoctor")
    graph.group("Image from your model files", 360).add("PreviewImage", images=report[1])
    return graph


TEMPLATES = {
    make.__name__: make
    for make in (
        text_to_image,
        image_to_image,
        check_dataset,
        train_auto,
        train_two_characters,
        train_lora,
        train_style_lora,
        train_low_memory,
        train_text_encoder_lora,
        train_slider,
        train_control,
        fine_tune,
        compare_checkpoints,
        sweep,
        train_with_stock_nodes,
        train_wan_text_to_video,
        train_wan_image_to_video,
        train_wan_22_experts,
        train_wan_22_5b,
        demo,
        doctor,
    )
}
