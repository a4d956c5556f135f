"""From a request and the model's recipe to an ordinary run."""

from __future__ import annotations

import math
import os
import re
import unicodedata
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...base.errors import require, some_of
from ...base.messages import say
from ...base.subjects import CHARACTER
from ...data.sources.dataset import Dataset, Source
from ...data.sources.repeats import read_folder_names
from ...data.sources.triggers import trained_items
from ...evaluation.scoring.subjects import is_sentence
from ...families.profile import Recipe
from ...interop.run_reading import run_from_document
from ...pipeline.models import Models
from ...training.run import Run
from .curating import IMAGE_KEYS, caption_keys
from .request import Places, Request

CHECKPOINTS = 6
_TRIGGER = re.compile(r"[^\W\d_][\w-]+")
_NO_OUTFIT = re.compile(
    r"(images?|imgs?|pics?|pictures?|photos?|dcim|camera|screen(shot|cap)s?|frames|stills|fan_?art|official|downloads?"
    r"|batch|part|page|set|data|dataset|train(ing)?|raw|originals?|crop(s|ped)?|upscaled|edited|good|best|new|old|extra"
    r"|more|misc|others?|folder|faces?|close-?ups?|portraits?|pixiv|twitter|\w*booru"
    r"|图片|图像|照片|截图|素材|原图|训练集|数据集|其他|新建文件夹|画像|写真|イラスト|スクショ|学習用|その他|新しいフォルダー?"
    r"|이미지|사진|그림|짤|스크린샷|원본|학습용|기타|새폴더)[\d_-]*",
    re.IGNORECASE,
)


def recipe_for(kind: str, models: Models) -> Recipe:
    recipes = models.profile.recipes
    require(
        kind in recipes,
        say("{name} has no recipe for a {kind}. Train it from a template or a run file.", name=models.name, kind=kind),
    )
    return recipes[kind]


def _has_sentences(dataset: Dataset) -> bool:
    items = trained_items(dataset)
    return sum(is_sentence(item.source.wording.tags(item.caption)) for item in items) > len(items) / 2


def _values(request: Request, recipe: Recipe, places: Places, dataset: Dataset | None) -> dict[str, Any]:
    images = 0
    if dataset:
        copies = {problem.path for problem in dataset.problems if problem.like}
        images = len({item.path for item in trained_items(dataset)} - copies)
    values: dict[str, Any] = recipe.values | {
        "qwen3": "given",  # the models' own files take the place of these two
        "vae": "given",
        "train_data_dir": str(request.folder),
        "trigger_word": request.trigger,
        "output_dir": str(places.runs),
        "output_name": request.name,
        "cache_dir": str(places.cache),
        "max_train_steps": request.steps or recipe.steps.for_images(images),
        "network_train_unet_only": True,
        "evaluate_during_training": True,
        "evaluation_kind": request.kind,
        "evaluation_choose_strength": True,
        **IMAGE_KEYS,
    }
    unwanted = []
    if not request.trigger:
        unwanted += ["preservation_weight", "preservation_size"]
    if "resolution" in request.keys:
        unwanted.append("extra_resolutions")
    if dataset and _has_sentences(dataset):
        unwanted.append("shuffle_caption")
    return {key: value for key, value in values.items() if key not in unwanted}


def _with_outfits(source: Source, dataset: Dataset) -> list[Source]:
    """Give each subfolder whose name is one word, and no usual name for a pile of images, that word as well."""
    paths = [item.path for item in dataset.items if item.path.is_relative_to(source.folder)]
    if source.is_reg or source.metadata_file or not paths:
        return [source]
    root = Path(os.path.commonpath([path.parent for path in paths]))  # a zip has a folder of its own
    places = [path.relative_to(root).parts for path in paths]
    names = sorted({parts[0] for parts in places if len(parts) > 1})
    readings = read_folder_names(names)
    trigger = source.captions.trigger
    sources = [replace(source, folder=root, subfolders=False)] if any(len(parts) == 1 for parts in places) else []
    for name in names:
        named = readings[name].named if name in readings else None
        word = unicodedata.normalize("NFC", named[2] if named else name)  # macOS stores kana and Hangul in parts
        inner = replace(source, folder=root / name, repeats=source.repeats * (int(named[1]) if named else 1))
        if _TRIGGER.fullmatch(word) and not _NO_OUTFIT.fullmatch(word) and word.lower() != trigger.lower():
            inner = replace(inner, captions=replace(source.captions, trigger=f"{trigger}, {word}"))
        sources.append(inner)
    return sources if any(one.captions.trigger != trigger for one in sources) else [source]


def plan_run(
    request: Request, models: Models, places: Places, dataset: Dataset | None, note: Callable[[str], None]
) -> Run:
    """`dataset` is the folder's captioned images. Without it, the run is good only for finding those."""
    values = _values(request, recipe_for(request.kind, models), places, dataset)
    if dataset:
        values |= caption_keys(dataset, request.kind, note)
    run = run_from_document(values, Path("the command line"), note, flags=request.keys)
    settings = request.adjust(run.settings)
    saving = settings.saving
    if not (saving.every_steps or saving.every_epochs):
        saving = replace(saving, every_steps=math.ceil(settings.steps / CHECKPOINTS))
    require(not settings.epochs, say("The automatic job counts in steps. Give those, and not epochs."))
    sources = run.sources
    if dataset and request.kind == CHARACTER:
        sources = tuple(part for source in sources for part in _with_outfits(source, dataset))
        triggers = dict.fromkeys(source.wording.trigger for source in sources)
        if outfits := [f'"{one}"' for one in triggers if one not in ("", request.trigger)]:
            note(say("Subfolders are trained as outfits. Prompt those with {names}.", names=some_of(outfits, 8)))
    return replace(run, files=models.files, sources=sources, settings=replace(settings, saving=saving))
