"""The automatic job's captions, from a model that suits the images."""

from __future__ import annotations

from ...base.callbacks import Observer
from ...base.messages import say
from ...data.captioning.medium import SIDE, are_photographs
from ...data.captioning.settings import Captioner, CaptionerSettings
from ...data.editing.history import History
from ...data.media.rendering import render_small
from ...data.sources.dataset import Dataset
from ...pipeline.models import Models
from ..captioners import SENTENCES_MODEL, load_captioner, model_folder, tagger_for
from ..captioning import Captioning, plan_captions, write_captions
from .request import Places, Request

_LOOKED_AT = 7


def caption_missing(
    request: Request, dataset: Dataset, models: Models, places: Places, observer: Observer
) -> Captioning:
    """Write the captions that are missing, and say if the images are photographs."""
    history = History([source.folder for source in dataset.sources], places.may_edit)
    plan = plan_captions(dataset, history, observer, cache=places.cache, permit=places.may_read)
    items = list({item.path: item for item in dataset.items}.values())
    sample = [render_small(item, SIDE) for item in items[:: -(-len(items) // _LOOKED_AT)]]
    tagger = tagger_for(models, observer)
    has_photographs = are_photographs(sample, tagger)
    if has_photographs:
        observer.note(say("These look like photographs. Anima is poor at those, so expect drawings of your subject."))
    name = request.captioner or (models.profile.tagger if tagger and not has_photographs else SENTENCES_MODEL)

    def load() -> Captioner:
        folder = model_folder(name, observer, models.captioner_folders)
        observer.note(
            say(
                "{count} images have no caption. {model} writes those.",
                count=len(plan.tasks),
                model=name.rpartition("/")[2],
            )
        )
        return load_captioner(folder, CaptionerSettings(), models.device, observer)

    if plan.tasks:
        with models.denoising(None, observer.note):
            write_captions(plan, load, observer)
    return plan
