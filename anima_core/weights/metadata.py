"""What a trained file says about itself. People publish these files, so it holds no paths."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime, timezone

RUN_KEY, FORM_KEY, RECIPE_KEY = "anima_run", "anima_form", "anima_recipe"
"""What makes a file a run's own: the run's identity, how the file was saved, and what the identity was made of."""
PLANNED_KEY, ASKED_KEY = "anima_planned_steps", "anima_asked_for"
"""They mark a result that was finished early, and a checkpoint that the user asked for."""
RUN_ID_KEY = "anima_run_id"
"""It tells apart the runs that have one identity."""
OWN_RUN_KEYS = RUN_ID_KEY, RUN_KEY, FORM_KEY, RECIPE_KEY, PLANNED_KEY, ASKED_KEY
DEPTH_KEY = "anima_blocks"
VALIDATION_KEY = "anima_validation_loss"
STEPS_KEY = "ss_steps"
TAGS_KEY = "ss_tag_frequency"
HASH_KEY = "sshs_model_hash"
SPEC_KEY, SPEC_VERSION = "modelspec.sai_model_spec", "1.0.0"


@dataclass(frozen=True)
class About:
    """What the user wants a result to say. The texts are modelspec's fields."""

    title: str = ""
    author: str = ""
    description: str = ""
    license: str = ""
    tags: str = ""
    usage_hint: str = ""
    merged_from: str = ""
    trigger_phrase: str = ""
    """Replaces the dataset's trigger words."""
    comment: str = ""
    caption_words: bool = True
    """Off leaves out the captions' tags, the folders' names and the dataset's trigger words."""
    minimal: bool = False
    """Leaves out all but what loaders and resuming need."""

    def metadata(self) -> dict[str, str]:
        names = ("title", "author", "description", "license", "tags", "usage_hint", "merged_from", "trigger_phrase")
        texts = {f"modelspec.{name}": getattr(self, name) for name in names} | {"ss_training_comment": self.comment}
        return {key: text for key, text in texts.items() if text}


def today() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


def run_metadata(
    *, name: str, base_name: str, depth: int, images: int, resolution: tuple[int, int], steps: int, epoch: int
) -> dict[str, str]:
    return {
        DEPTH_KEY: str(depth),
        STEPS_KEY: str(steps),
        "ss_epoch": str(epoch),
        "ss_output_name": name,
        "ss_sd_model_name": base_name,
        "ss_num_train_images": str(images),
        "ss_resolution": str(resolution),
        SPEC_KEY: SPEC_VERSION,
        "modelspec.title": name,
        "modelspec.resolution": "{}x{}".format(*resolution),
        "modelspec.date": today(),
    }
