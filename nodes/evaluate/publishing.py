"""The node that packs a LoRA for a model page."""

from __future__ import annotations

from typing import Any

from comfy_api.latest import io

from ...anima_core.base.errors import require_choice
from ...anima_core.jobs.publishing.archive import write_archive
from ...anima_core.jobs.publishing.publication import Publication
from ...anima_core.jobs.publishing.settings import PublishSettings
from ...anima_core.runs.folder import RunFolder
from .. import prompting, sockets
from ..host import fingerprints, paths
from ..host.models import HostModels, Sockets
from ..host.progress import NodeObserver
from ..host.queueing import Queued, validate_or_raise
from ..host.results import PUBLISHED, lora_file
from ..models.loras import CATEGORY, lora_fingerprint, lora_input
from ..widgets import combo_input, declared_inputs, field_values, text_input

_ALL_TAGS = "all but the triggers"
_NO_TAGS = "none"
_written = fingerprints.Ledger()


def _strips_tags(value: str | bool) -> bool:
    """A saved workflow may hold a switch's value. That was off by default, so it is no request for the tags."""
    if not isinstance(value, bool):
        require_choice("strip_tags", value, (_ALL_TAGS, _NO_TAGS))
    return value != _NO_TAGS


def _check(node: Queued) -> None:
    _strips_tags(node.value("strip_tags"))
    PublishSettings(name=node.value("name") or "")
    if node.value("prompts").strip():
        prompting.check(node)


class AnimaPublishLoRA(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        prompts = "The samples, one on each line, with [trigger] for the trigger word. Empty draws built-in ones."
        tags = "Which of the dataset's tags to leave out of the metadata. For sentences, the tags are parts of them."
        required = [
            *sockets.base_model_inputs("The base model, without the LoRA."),
            lora_input(),
            "trigger_word title author description",
            combo_input("strip_tags", (_ALL_TAGS, _NO_TAGS), tags),
            "name",
            text_input("prompts", prompts, multiline=True),
            text_input("negative", "For lines without --n. Empty uses a list of common faults and of adult ratings."),
            *prompting.picture_inputs(0, "For prompts without --w and --h. 0 is the size that it was trained at."),
        ]
        return io.Schema(
            node_id="AnimaPublishLoRA",
            display_name="Publish Anima LoRA",
            category=CATEGORY,
            description="Packs a LoRA with its samples, model card and licence into a zip. It uploads nothing.",
            search_aliases=["share lora", "model card", "civitai", "hugging face", "release", "readme", "thumbnail"],
            inputs=declared_inputs(PublishSettings, required=required),
            outputs=[io.String.Output(display_name="zip_name", tooltip="The zip's path in the output folder.")],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, lora_name: str | None = None, **_: Any) -> str:
        return f"{lora_fingerprint(lora_name)} {_written.fingerprint()}"

    @classmethod
    def validate_inputs(cls, strip_tags: Any = None) -> bool:
        """Naming `strip_tags` turns off the host's own check, which would refuse the value of a saved switch."""
        return validate_or_raise(_check)

    @classmethod
    def execute(cls, lora_name: str, prompts: str, **inputs: Any) -> io.NodeOutput:
        observer = NodeObserver()
        values = field_values(PublishSettings, inputs)
        settings = PublishSettings(strip_tags=_strips_tags(inputs["strip_tags"]), **values)
        job = Publication(lora_file(lora_name), settings, observer, [paths.output_folder("loras")])
        job.choose_prompts(prompts, prompting.sampling_of(inputs))
        archive = write_archive(job, paths.output_folder(PUBLISHED), HostModels(Sockets.among(inputs), observer))
        _written.record([archive])
        if job.licensing.still_to_add:
            _written.expire(archive.name)  # the next Run tries to fetch the licence again
        shown = {
            "images": [paths.view_of(file) for file in sorted(archive.with_suffix("").glob("samples/*.png"))],
            "anima_run": [RunFolder.of(job.lora).name],
            "zip": [{"file": paths.view_of(archive), "bytes": archive.stat().st_size}],
        }
        report = observer.report(
            job.licensing.still_to_add or "It is ready to share.",
            f"{job.lora.name} is packed as {job.name} in output/{PUBLISHED}/{archive.name}. Nothing was uploaded.",
        )
        return io.NodeOutput(f"{PUBLISHED}/{archive.name}", ui=report.as_dict() | shown)
