"""Pieces that the host tests build their graphs from."""

import json
from pathlib import Path

from anima_core.data.sources.captions import TRIGGER_PLACEHOLDER
from anima_core.demo import miniature
from anima_core.families.anima.family import ANIMA
from anima_core.families.generate import empty_latents, generate
from anima_core.sampling.euler import SampleSettings
from tools.workflows.__main__ import FOLDER
from tools.workflows.parts import Models

from ..conformance.kit import encoded
from .server import Flow

MINIATURE = {"model": miniature.MODEL.name, "text_encoder": miniature.TEXT_ENCODER.name, "vae": miniature.VAE.name}
PROMPT, NEGATIVE = "a (blue:1.2) star on a white background", "red"


SAVED = Path(__file__).with_name("saved")
SEPARATE_NODES = "separate_nodes"
"""A saved workflow that captions, trains, evaluates and publishes with a node for each."""


def shipped(name, trigger="zork", **changes):
    """A workflow's API copy, with a trigger word, and some inputs replaced in the nodes of some kinds or titles."""
    folder = SAVED if name == SEPARATE_NODES else FOLDER
    prompt = json.loads((folder / f"api/{name}.json").read_text(encoding="utf-8"))
    for node in prompt.values():
        if node["inputs"].get("value") == TRIGGER_PLACEHOLDER:
            node["inputs"]["value"] = trigger
        node["inputs"] |= changes.get(node["class_type"], {}) | changes.get(node["_meta"]["title"], {})
    return prompt


def ours(flow, files=MINIATURE, precision="fp32", **inputs):
    loader = flow.add("AnimaLoader", precision=precision, **{**files, **inputs})
    return Models(loader[0], loader[1], loader[2])


def stock(flow, files):
    return Models(
        flow.add("UNETLoader", unet_name=files["model"])[0],
        flow.add("CLIPLoader", clip_name=files["text_encoder"])[0],
        flow.add("VAELoader", vae_name=files["vae"])[0],
    )


def prompts(flow, models):
    return {
        name: flow.add("Qwen3T5Encode", text_encoder=models.text_encoder, text=text)[0]
        for name, text in (("positive", PROMPT), ("negative", NEGATIVE))
    }


def empty(flow, width=64, height=64, batch_size=1):
    return flow.add("EmptyLatentImage", width=width, height=height, batch_size=batch_size)[0]


def euler(flow, model, texts, latent=None, **settings):
    settings = {"steps": 4, "cfg": 4.0, "seed": 7, **settings}
    return flow.add("AnimaEulerSampler", model=model, latent=latent or empty(flow), **texts, **settings)[0]


def ksampler(flow, model, texts, latent=None, **settings):
    settings = {"steps": 4, "cfg": 4.0, "seed": 7, "sampler_name": "euler", "scheduler": "simple", **settings}
    return flow.add("KSampler", model=model, latent_image=latent or empty(flow), **texts, **settings)[0]


def with_lora(flow, model, file):
    return flow.add("LoraLoaderModelOnly", model=model, lora_name=file, strength_model=1.0)[0]


def cached(flow, models, path, **options):
    dataset = flow.add("AnimaDataset", path=str(path), **{"resolution": 64, **options})
    return flow.add("AnimaCacheDataset", dataset=dataset[0], text_encoder=models.text_encoder, vae=models.vae)


def trained(flow, model, cache, name, **settings):
    settings = {"steps": 6, "learning_rate": 0.003, "rank": 4, **settings}
    return flow.add("AnimaTrainLoRA", model=model, cache=cache[0], name=name, **settings)


def previews(flow, models, **settings):
    settings = {"prompts": PROMPT, "negative": NEGATIVE, "steps": 4, "seed": 7, "every": 0, **settings}
    return flow.add("AnimaPreviewSettings", text_encoder=models.text_encoder, vae=models.vae, **settings)[0]


def base_sample(host, nudge):
    """`nudge` makes the host compute it again, and changes nothing."""
    flow = Flow()
    models = ours(flow)
    latent = flow.add("LatentMultiply", samples=empty(flow), multiplier=nudge)[0]
    flow.keep(base=euler(flow, models.model, prompts(flow, models), latent))
    return host.run(flow)["base"]


def core_latents(model, outcome, steps=4):
    """The trainer's own forward pass, on the conditioning that a run has kept."""
    positive, negative = (
        [encoded(t["rows"][0], {"t5": t["t5xxl_ids"].tolist(), "t5_weights": t["t5xxl_weights"].tolist()})]
        for t in (outcome["positive"], outcome["negative"])
    )
    return generate(ANIMA, model, positive, negative, empty_latents(ANIMA, 64, 64), SampleSettings(steps, seed=7))
