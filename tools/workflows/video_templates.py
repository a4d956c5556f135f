"""The workflows that train Wan. Their models come from the stock loaders."""

from __future__ import annotations

from typing import Any

from anima_core.families.wan.family import WAN, WAN_5B
from anima_core.interop.comfyui.graph import Graph

from . import naming
from .canvas import WAN_22_DOWNLOADS, WAN_DOWNLOADS

T2V, I2V, TEXT_ENCODER, VAE, CLIP_VISION = WAN_DOWNLOADS
LOW_NOISE, HIGH_NOISE, TI2V, VAE_22 = WAN_22_DOWNLOADS
_OFFERS = WAN_DOWNLOADS | WAN_22_DOWNLOADS
_STEPS = (
    f"1. {naming.STEP}\n"
    "2. Drop your folder of videos and `.txt` captions on **Anima Dataset**, or set its **path**.\n"
    "3. Describe your motion in the previews' **prompts**{}.\n"
    "4. Press **Run**. After Pause, Cancel or a crash, Run resumes."
)


def _training(advice: str, model: str, shift: float, scene: str) -> Graph:
    """That of two experts ends with the LoRA, which ComfyUI's own template for them then loads."""
    graph, starts_from_image, family = Graph(), model == I2V, WAN_5B if model == TI2V else WAN
    vae_name, second = VAE_22 if model == TI2V else VAE, [HIGH_NOISE] * (model == LOW_NOISE)
    start = graph.group("Start here", 380)
    start.note(f"{advice} The LoRA lands in `output/loras`.\n\n{_STEPS.format('' if second else ' and in **Prompt**')}")
    name, trigger = naming.name_and_trigger(start, "my_motion")

    group, files = (
        graph.group("Models", 380, below=True),
        [model, *second, TEXT_ENCODER, vae_name, *[CLIP_VISION] * starts_from_image],
    )
    base = group.add("UNETLoader", unet_name=model)[0]
    experts = (
        {"high_noise_model": group.add("UNETLoader", "High-noise expert", unet_name=HIGH_NOISE)[0]} if second else {}
    )
    text_encoder = group.add("CLIPLoader", clip_name=TEXT_ENCODER, type="wan")[0]
    vae = group.add("VAELoader", vae_name=vae_name)[0]
    encoders: dict[str, Any] = {"text_encoder": text_encoder, "vae": vae}
    vision = {"clip_vision": group.add("CLIPVisionLoader", clip_name=CLIP_VISION)[0]} if starts_from_image else {}
    links = (f"- [{_OFFERS[file]['directory']}/{file}]({_OFFERS[file]['url']})" for file in files)
    group.note("**Models**, for ComfyUI's `models` folder:\n\n" + "\n".join(links))

    group = graph.group("Dataset", 400)
    below = graph.group("Dataset settings", 400, below=True)
    sides = {"pictures": below.add("AnimaPictureSettings", bucket_step=32)[0]} if model == TI2V else {}
    videos = below.add(
        "AnimaVideoSettings",
        extraction="uniform",
        samples=3,
        still_images=not starts_from_image,
        fps=float(family.frame_rate),
    )
    dataset = group.add(
        "AnimaDataset", trigger_word=trigger, resolution=704 if model == TI2V else 480, videos=videos[0], **sides
    )

    group, cfg = graph.group("Cache, previews and checkpoints"), WAN.sampler.usual.cfg
    drawing = {"prompts": f"[trigger], {scene}", "trigger_word": trigger, "steps": 20, "cfg": cfg}
    settings = {
        "cache": group.add("AnimaCacheDataset", dataset=dataset[0], **encoders, **vision)[0],
        "previews": group.add("AnimaPreviewSettings", **encoders, **drawing)[0],
        "saving": group.add("AnimaSaveSettings", every=250)[0],
    }
    group = graph.group("Train", 640)
    noise = graph.group("Training settings", below=True).add(
        "AnimaNoiseSettings", timestep_sampling="shift", discrete_flow_shift=shift
    )
    trained = group.add(
        "AnimaTrainLoRA", model=base, name=name, learning_rate=1e-4, noise=noise[0], **settings, **experts
    )
    if second:
        return graph

    group = graph.group("Prompt", 380)
    text = group.add("StringConcatenate", "Prompt", string_a=trigger, string_b=scene, delimiter=", ")
    image = {"start_image": group.add("LoadImage", image="example.png")[0], "vae": vae} if starts_from_image else {}
    size = dict(zip(("width", "height"), family.sampler.size, strict=True))
    prompt = group.add("WanVideoPrompt", text_encoder=text_encoder, prompt=text[0], **size, **image, **vision)
    group = graph.group("Video with the LoRA", 480)
    latent = group.add("WanUniPCSampler", model=trained[0], positive=prompt[0], negative=prompt[1], latent=prompt[2])
    frames = group.add("WanVAEDecode", vae=vae, latent=latent[0])
    video = group.add("CreateVideo", images=frames[0], fps=float(family.frame_rate))
    group.add("SaveVideo", video=video[0], filename_prefix="wan_lora")
    return graph


def train_wan_text_to_video() -> Graph:
    return _training(
        "**A Wan 2.1 text-to-video LoRA** learns a motion from 10 to 50 videos of over two seconds, each one shot "
        "without cuts. Images in the folder are trained too. The 14B model works in place of the 1.3B.",
        T2V,
        3.0,
        "a woman in a red coat on a city street, seen from the front",
    )


def train_wan_image_to_video() -> Graph:
    return _training(
        "**A Wan 2.1 image-to-video LoRA** learns what follows a clip's first frame, from 10 to 50 videos of over two "
        "seconds, each one shot without cuts. Its 14B model needs 32 GB of RAM.",
        I2V,
        5.0,
        "the subject moves, and the camera stays still",
    )


def train_wan_22_experts() -> Graph:
    return _training(
        "**One LoRA for both experts of Wan 2.2 A14B.** Both stay in RAM, so it needs 48 GB of that. Load the LoRA on "
        "each of them. Image-to-video works too: load those two experts, and turn **still_images** off.",
        LOW_NOISE,
        5.0,
        "a woman in a red coat on a city street, seen from the front",
    )


def train_wan_22_5b() -> Graph:
    return _training(
        "**A LoRA for Wan 2.2 TI2V-5B** learns a motion at 24 frames a second, from 10 to 50 videos that are each one "
        "shot without cuts. If you will use it with start images, turn on the trainer's **image_to_video**.",
        TI2V,
        5.0,
        "a woman in a red coat on a city street, seen from the front",
    )
