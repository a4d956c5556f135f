"""The node that packs a LoRA for a model page."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from comfy_api.latest import io
from PIL import Image

from ..anima_core.base.callbacks import QUIET
from ..anima_core.base.errors import require
from ..anima_core.base.files import numbered
from ..anima_core.data.media.images import to_image
from ..anima_core.jobs.publishing.publication import Publication
from ..anima_core.jobs.publishing.settings import PublishSettings
from ..anima_core.jobs.trip.packing import write_zip
from . import prompting, sockets
from .drawing import CheckpointSampler
from .host import fingerprints, paths
from .host.encoders import codec_of, text_encoder_of, vae_of
from .host.progress import NodeObserver
from .host.queueing import Queued, insist
from .host.weights import opened_model, source_files
from .loras import CATEGORY, lora_fingerprint, lora_input
from .widgets import declared_inputs, field_values, words

FOLDER = "anima_published"
_MARK = "Anima Nodes: published LoRA"
_written = fingerprints.Ledger()


def _file_names(model: Any, text_encoder: Any, vae: Any) -> list[str]:
    """Name the three models' files, which the samples' workflow loads."""
    files = (
        None if model.patches else next(iter(source_files(model)), None),
        text_encoder_of(text_encoder).path,
        vae_of(vae).path,
    )
    require(
        all(files),
        "The samples could not be drawn again from a model with LoRAs or other changes. Connect the loader's own "
        "model, text encoder and VAE. The LoRA comes from lora_name.",
    )
    return [path.name for path in files if path]


def _samples(job: Publication, model: Any, text_encoder: Any, vae: Any, observer: NodeObserver) -> list[Image.Image]:
    family = opened_model(model)[0]
    require(family is job.family, f"{job.lora.name} is for {job.base.title}, and the connected model is not.")
    latents = CheckpointSampler(family, model, text_encoder, True, job, {}, observer)(job.lora, 1)
    codec = codec_of(vae, 0, QUIET, space=family.latent_space)
    return [to_image(codec.decode_raw(one)[0]) for one in latents]


def _zip_of(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.zip")


def _check(node: Queued) -> None:
    PublishSettings(name=node.value("name") or "")
    if node.value("prompts").strip():
        prompting.check(node)


class AnimaPublishLoRA(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        prompts = "The samples, one on each line, with [trigger] for the trigger word. Empty draws four built-in ones."
        required = [
            *sockets.base_model_inputs("The base model, without the LoRA."),
            lora_input(),
            "trigger_word title author description strip_tags name",
            words("prompts", prompts, multiline=True),
            words("negative", "For lines without --n. Empty uses a list of common faults."),
            *prompting.picture_inputs(0, "For prompts without --w and --h. 0 is the size that it was trained at."),
        ]
        return io.Schema(
            node_id="AnimaPublishLoRA",
            display_name="Publish Anima LoRA",
            category=CATEGORY,
            description="Packs a LoRA with its thumbnail, samples and model card into a zip. It uploads nothing.",
            search_aliases=["share lora", "model card", "civitai", "hugging face", "release", "readme", "thumbnail"],
            inputs=declared_inputs(PublishSettings, required=required),
            outputs=[io.String.Output(display_name="zip_name", tooltip="The zip's path in the output folder.")],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, lora_name: str | None = None, **_: Any) -> str:
        return f"{lora_fingerprint(lora_name)} {_written.fingerprint()}"

    @classmethod
    def validate_inputs(cls) -> bool:
        return insist(_check)

    @classmethod
    def execute(
        cls, model: Any, text_encoder: Any, vae: Any, lora_name: str, prompts: str, negative: str, **inputs: Any
    ) -> io.NodeOutput:
        observer, settings = NodeObserver(), PublishSettings(**field_values(PublishSettings, inputs))
        job = Publication(paths.model_path("loras", lora_name), settings, observer)
        sampling = {name: inputs[name] for name in ("width", "height", "steps", "cfg", "seed")}
        sampling |= {"negative": negative or job.family.prompts.negative, "flow_shift": job.family.sampler.usual.shift}
        job.choose_prompts(prompts, lambda text: prompting.prompts_of(lambda note: None, text, **sampling))
        names = _file_names(model, text_encoder, vae) if job.prompts else []
        images = _samples(job, model, text_encoder, vae, observer) if job.prompts else []
        places = numbered(paths.output_folder(FOLDER), job.name, "")
        folder = next(one for one in places if not (os.path.lexists(one) or os.path.lexists(_zip_of(one))))
        files, archive = job.write(folder, images, names), _zip_of(folder)
        write_zip(archive, {file.relative_to(folder.parent).as_posix(): file for file in files}, _MARK, observer)
        _written.record([archive])
        shown = {
            "images": [paths.view_of(file) for file in files if file.parent != folder],
            "zip": [{"file": paths.view_of(archive), "bytes": archive.stat().st_size}],
        }
        report = observer.report(f"It is ready in output/{FOLDER}/{folder.name}. Nothing was uploaded.")
        return io.NodeOutput(f"{FOLDER}/{archive.name}", ui=report.as_dict() | shown)
