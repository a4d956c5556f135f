"""Writing a run's weights with their metadata: checkpoints, the best of them, and the result."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path

from ...base.errors import AnimaError
from ...base.files import delete, unused
from ...base.hashing import key_of
from ...data.sources.dataset import Dataset
from ...methods.lllite.files import METADATA_PREFIX
from ...runs.files import checkpoints_of, steps_in
from ...runs.record import RunRecord
from ...runtime.precision import DTYPES
from ...weights.lazy import Weights
from ...weights.metadata import (
    ASKED_KEY,
    BOUNDARY_KEY,
    DEPTH_KEY,
    PLANNED_KEY,
    RECIPE_KEY,
    SLIDER_KEY,
    STEPS_KEY,
    About,
    run_metadata,
    trigger_metadata,
)
from ...weights.tensor_file import SUFFIX, stored_bytes, write_weights
from ..distributed.context import DistributedContext
from ..optim.kinds import KINDS
from ..schedule import Schedule
from ..settings import OutputSettings, SaveSettings, TrainSettings
from ..trainer import Trainer
from .disk import save_somewhere

_MAX_TAGS = 1000
_HEADER_BYTES = 1_000_000
"""Enough for the names of the tensors and the counts of the tags."""
_NETWORK_KEYS = ("ss_base_model_version", "ss_network_module", "ss_network_dim", "ss_network_alpha")
_MINIMAL = (DEPTH_KEY, STEPS_KEY, PLANNED_KEY, ASKED_KEY, *_NETWORK_KEYS)
_NOISE_KEYS = """timestep_sampling sigmoid_scale discrete_flow_shift weighting_scheme logit_mean logit_std mode_scale
loss_type ip_noise_gamma min_timestep max_timestep""".split()


def form_of(output: OutputSettings) -> str:
    """Name how a result is saved. The same weights with other keys, dtype or metadata are another result."""
    changed = {name: value for name, value in asdict(output.about).items() if value != getattr(About, name)}
    return " ".join([output.key_style, output.precision, *([key_of(changed)[:8]] if changed else [])])


def caption_metadata(dataset: Dataset, about: About) -> dict[str, str]:
    """Name the triggers, and count the commonest tags if they are wanted."""
    triggers = [about.trigger_phrase] if about.trigger_phrase else [one.wording.trigger for one in dataset.sources]
    tags = Counter[str]()
    if about.caption_words:
        for item in {item.path: item for item in dataset.items if not item.held_out}.values():
            wording = item.source.wording
            own = dict.fromkeys(filter(None, (wording.trigger, *wording.caption_tags(item.caption))))
            tags.update(own.keys())
    return trigger_metadata(list(dict.fromkeys(filter(None, triggers))), dict(tags.most_common(_MAX_TAGS)))


def settings_metadata(settings: TrainSettings, schedule: Schedule) -> dict[str, str]:
    optimizer = settings.optimizer
    values = {
        "learning_rate": optimizer.learning_rate,
        "optimizer": KINDS[optimizer.kind].title,
        "lr_scheduler": optimizer.schedule,
        "max_train_steps": schedule.total_steps(),
        "batch_size_per_device": settings.batch_size,
        "total_batch_size": settings.batch_size * settings.accumulation * schedule.world_size,
        "gradient_accumulation_steps": settings.accumulation,
        "seed": settings.seed,
        **{name: getattr(settings.noise, name) for name in _NOISE_KEYS},
    }
    metadata = {f"ss_{name}": str(value) for name, value in values.items()}
    if settings.experts.boundary:
        metadata[BOUNDARY_KEY] = str(settings.experts.boundary)
    if settings.slider.is_in_use:
        metadata[SLIDER_KEY] = json.dumps([settings.slider.negative, settings.slider.positive])
    return metadata


def _is_expired(step: int, now: int, saving: SaveSettings, per_epoch: int) -> bool:
    """Whether a checkpoint is too old under every interval that it was saved for."""
    by_epochs = (saving.every_epochs or 0) * per_epoch
    rules = [
        (saving.every_steps, saving.keep_steps and step < now - saving.keep_steps),
        (by_epochs, saving.keep_epochs and step <= now - saving.keep_epochs * by_epochs),
    ]
    verdicts = [is_old for interval, is_old in rules if interval and step % interval == 0]
    return bool(verdicts) and all(verdicts)


@dataclass
class Results:
    """Writes and prunes a run's checkpoints and its result."""

    record: RunRecord
    dataset: Dataset
    schedule: Schedule
    base_name: str
    marks: Mapping[str, str]
    _failures: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        settings = self.schedule.settings
        self.result = self.record.result
        words = caption_metadata(self.dataset, settings.output.about)
        self._metadata = settings_metadata(settings, self.schedule) | words | settings.output.about.metadata()

    def size(self, trainer: Trainer) -> int:
        """The bytes of one file."""
        output = self.schedule.settings.output
        return stored_bytes(trainer.trainable.export(output.key_style, DTYPES[output.precision])[0]) + _HEADER_BYTES

    @contextmanager
    def tolerating_failure(self, trainer: Trainer, always_say: bool = False) -> Iterator[None]:
        """Report a failed save once, and go on: a full disk may have room again by the next one."""
        try:
            yield
        except AnimaError as error:
            if always_say or str(error) not in self._failures:
                self._failures.add(str(error))
                trainer.observer.note(f"Saving failed at step {trainer.step}, and the run goes on. {error}")

    def save(self, trainer: Trainer, path: Path, distributed: DistributedContext, more: Mapping[str, str]) -> Path:
        """Save the weights as they are now. Only this run's own checkpoints are ever replaced."""
        output = self.schedule.settings.output
        step = trainer.step
        weights, own = trainer.trainable.export(output.key_style, DTYPES[output.precision], trainer.updater.result)
        metadata = run_metadata(
            name=path.stem,
            base_name=self.base_name,
            depth=len(trainer.denoiser.family.blocks(trainer.denoiser.model)),
            images=sum(item.repeats for item in self.dataset.items),
            resolution=self.dataset.sources[0].buckets.resolution,
            steps=step,
            epoch=self.schedule.epoch_of(step),
        )
        metadata |= {**own, **self._metadata, **more}
        if trainer.settings.optimizer.auto_rate:
            metadata["ss_learning_rate"] = str(trainer.updater.settings.learning_rate)
        if output.about.minimal:
            metadata = {
                key: value for key, value in metadata.items() if key in _MINIMAL or key.startswith(METADATA_PREFIX)
            }
        marks = {key: value for key, value in self.marks.items() if key != RECIPE_KEY or not output.about.minimal}

        def write(whole: Weights) -> Path:
            def is_own(there: Path) -> bool:
                """A file of this run under the result's name is a checkpoint that the user has renamed."""
                return path != self.result and self.record.owns(there)

            target = unused(path.parent, path.stem, SUFFIX, is_own)
            write_weights(target, whole, metadata | marks, overwrite=is_own)
            return target

        return distributed.write(weights, write)

    def save_result(self, trainer: Trainer, more: Mapping[str, str]) -> None:
        """Save the result, unless the run was stopped after that, during its last previews."""
        record = self.record
        distributed = trainer.distributed
        if distributed.broadcast(lambda: steps_in(record.own_metadata(record.saved))) != trainer.step:
            save = partial(self.save, trainer, distributed=distributed, more=more)
            saved = save_somewhere(save, self.result, self.size(trainer), trainer.observer, distributed)
            record.saved_as = saved.name if saved != self.result else ""

    def prune(self, up_to: int, spare: Path | None = None) -> None:
        """Delete old checkpoints up to this step. Those from Save now stay, and so does `spare`."""
        saving = self.schedule.settings.saving
        if not (saving.keep_last or saving.keep_steps or saving.keep_epochs):
            return
        reached = {step: path for step, path in checkpoints_of(self.result).items() if step <= up_to}
        own = {step: path for step, path in reached.items() if self._is_routine(path)}
        recent = list(own)[-(saving.keep_last or len(own)) :]
        for step, path in own.items():
            if path != spare and (step not in recent or _is_expired(step, max(own), saving, self.schedule.per_epoch)):
                delete(path, self._is_routine)

    def _is_routine(self, path: Path) -> bool:
        metadata = self.record.own_metadata(path)
        return bool(metadata) and ASKED_KEY not in metadata
