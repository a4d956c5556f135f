"""Describing images with a vision-language model, through transformers. No code in a model's folder is run."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from ...base.callbacks import Observer, stop_if_asked
from ...base.errors import AnimaError, first_line, require
from ...base.toml_file import read_json
from ...runtime.memory import is_out_of_memory
from ...runtime.precision import compute_dtype
from .settings import CaptionerSettings

SIDE = 1024
"""Larger images cost more tokens and VRAM, and hardly change a caption."""
_OPENING = re.compile(
    r"(in (this|the) (image|picture),? (we|i) can see|in (this|the) (image|picture),?( there (is|are))?"
    r"|(this|the) (image|picture) (shows|depicts|features|displays|contains|presents|is of|is)|this is an image of) ",
    re.IGNORECASE,
)
_SENTENCE = re.compile(r"\S.*?(?:[.!?][\"”')]*(?=\s|$)|[。！？]|$)")


def tidied(answer: str, is_cut_off: bool) -> str:
    """Make an answer one line, without "This image shows", repeated sentences, and a last one that is unfinished."""
    text = " ".join(re.sub(r"<think>.*?</think>|\*\*|[\0-\x08\x0e-\x1f]", "", answer, flags=re.DOTALL).split())
    if opening := _OPENING.match(text):
        text = text[opening.end()].upper() + text[opening.end() + 1 :]
    sentences = _SENTENCE.findall(text)
    if is_cut_off and sentences[1:] and not re.search(r"[.!?。！？][\"”')]*$", text):
        sentences.pop()
    return " ".join(dict.fromkeys(sentences))


@dataclass(frozen=True)
class VisionLanguageModel:
    model: Any
    processor: Any
    settings: CaptionerSettings
    side: int = SIDE

    @property
    def max_batch_size(self) -> int:
        return self.settings.batch_size

    @torch.no_grad()
    def caption(self, images: Sequence[Image.Image]) -> list[str]:
        settings = self.settings
        processor = self.processor
        chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": settings.instruction}]}]
        text = processor.apply_chat_template(chat, add_generation_prompt=True)
        start = processor.tokenizer.bos_token
        inputs = processor(
            text=[text] * len(images),
            images=[[image] for image in images],
            add_special_tokens=not (start and text.startswith(start)),
            padding=True,
            return_tensors="pt",
        ).to(self.model.device, self.model.dtype)
        ids = self.model.generate(**inputs, do_sample=False, max_new_tokens=settings.max_tokens)
        ids = ids[:, inputs["input_ids"].shape[1] :]
        answers = processor.batch_decode(ids, skip_special_tokens=True)
        ends = processor.tokenizer.all_special_ids
        return [tidied(answer, int(row[-1]) not in ends) for answer, row in zip(answers, ids, strict=True)]


def load_vision_language_model(
    folder: Path, settings: CaptionerSettings, device: torch.device, observer: Observer
) -> VisionLanguageModel:
    import transformers

    require((folder / "config.json").is_file(), f"{folder} has no config.json, so it is not a model's folder.")
    config = read_json(folder / "config.json", observer.note)
    kind = config.get("model_type") if isinstance(config, dict) else None
    require(bool(kind), f"{folder} has no model of transformers. If it is a tagger, it lacks selected_tags.csv.")
    if kind not in transformers.models.auto.modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        needs_code = isinstance(config, dict) and "auto_map" in config
        why = "It needs its own code, which is never run." if needs_code else "A newer transformers may know it."
        raise AnimaError(
            f"{folder} has a model of the type {kind}, which is no vision-language model of transformers "
            f"{transformers.__version__}. {why}"
        )
    safely: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}
    dtype = {"torch_dtype" if transformers.__version__.startswith("4.") else "dtype": compute_dtype("auto", device)}
    try:
        processor = transformers.AutoProcessor.from_pretrained(folder, padding_side="left", **safely)
        model, found = transformers.AutoModelForImageTextToText.from_pretrained(
            folder, use_safetensors=True, output_loading_info=True, **safely, **dtype
        )
    except Exception as error:  # transformers raises many exception types
        if is_out_of_memory(error):
            raise
        raise AnimaError(f"Cannot load the model in {folder}: {first_line(error)}.") from error
    require(not found["missing_keys"], f"The weights in {folder} do not fit its config.json.")
    require(bool(getattr(processor, "chat_template", None)), f"{folder} has no chat template. Use an instruct model.")
    if getattr(processor.image_processor, "do_image_splitting", False):  # SmolVLM would enlarge each image to 17 tiles
        processor.image_processor.do_image_splitting = False
    for layer in (layer for stack in model.modules() if isinstance(stack, torch.nn.ModuleList) for layer in stack):
        layer.register_forward_pre_hook(lambda *_: stop_if_asked(observer))
    return VisionLanguageModel(model.to(device).eval(), processor, settings)
