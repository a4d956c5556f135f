"""A training run's settings. The defaults are sd-scripts', so that a run file means the same here."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from ..base.errors import AnimaError, require
from ..base.files import require_file_name
from ..base.settings import Settings, Widget, groups_of, setting
from ..evaluation.settings import EvaluationSettings, FastSampling
from ..methods.contract import Method
from ..methods.finetune.settings import FineTuneSettings
from ..methods.lllite.settings import LLLiteSettings
from ..methods.lora.keys import KEY_STYLES
from ..methods.lora.settings import LoraSettings
from ..pipeline.model_files import LoadOptions
from ..pipeline.prompts import Prompt
from ..runtime.precision import DTYPES
from ..runtime.quantizing import OFF
from ..sampling.flow import NoiseSettings
from ..weights.metadata import About
from .memory.settings import MemorySettings
from .objectives.experts import ExpertSettings
from .objectives.preservation import Preservation
from .objectives.slider import Slider
from .objectives.start_frame import StartFrame
from .optim.kinds import KINDS
from .optim.settings import OptimizerSettings
from .text_encoder import TextEncoderTraining

TRACKERS = {"none": (), "tensorboard": ("tensorboard",), "wandb": ("wandb",), "all": ("tensorboard", "wandb")}
_WEIGHTS_SUFFIX = re.compile(r"(?<=.)(\.(safetensors|ckpt))+$", re.IGNORECASE)
_IN_TRAINING_NODE = partial(Widget, node="the training node")
_IN_ADAPTER_NODE = partial(Widget, node="Anima Adapter Settings")
_SAVE_PRECISION = _IN_ADAPTER_NODE("save_precision", default="bf16")
_interval = partial(setting, None, gt=0, widget=Widget("every, unit", custom=True), affects_result=False)


def run_name(typed: str) -> str:
    """People also type a run's name with the suffix of its file."""
    return _WEIGHTS_SUFFIX.sub("", typed)


@dataclass(frozen=True)
class OutputSettings(Settings):
    """Where the result is saved, and in which format."""

    folder: Path = setting(Path("output"), key="output_dir", widget=None, affects_result=False)
    """The folder for the result, its checkpoints and its state. Nodes save in ComfyUI's output folder."""
    name: str = setting("last", key="output_name", widget=_IN_TRAINING_NODE(), affects_result=False)
    """The result's file name, with or without `.safetensors`. Each name has its own run."""
    key_style: str = setting(
        "comfyui", key="lora_key_style", choices=KEY_STYLES, widget=_IN_ADAPTER_NODE(), affects_result=False
    )
    """How an adapter's tensors are named. ComfyUI loads both styles, and some other programs need `kohya`."""
    precision: str = setting(
        "fp32",
        key="save_precision",
        choices=DTYPES,
        aliases={"float": "fp32"},
        widget=_SAVE_PRECISION,
        affects_result=False,
    )
    """The dtype of the saved weights. `fp32` doubles the file's size."""
    about: About = field(default_factory=About)

    def __post_init__(self) -> None:
        self._check()
        object.__setattr__(self, "name", run_name(self.name))
        require_file_name("The output name (output_name)", self.name)


@dataclass(frozen=True)
class Every(Settings):
    """An interval in steps, in epochs, or in both. None means never."""

    every_steps: int | None = _interval()
    every_epochs: int | None = _interval()

    def is_due(self, step: int, per_epoch: int) -> bool:
        intervals = (self.every_steps, (self.every_epochs or 0) * per_epoch)
        return step > 0 and any(step % interval == 0 for interval in intervals if interval)


@dataclass(frozen=True)
class SaveSettings(Every):
    """When checkpoints and the training state are saved, and which are kept."""

    every_steps: int | None = _interval(key="save_every_n_steps")
    """Save a checkpoint after this many steps, in the result's precision and key style."""
    every_epochs: int | None = _interval(key="save_every_n_epochs")
    """Save a checkpoint after this many epochs."""
    keep_last: int | None = setting(
        None, key="save_last_n_checkpoints", gt=0, widget=Widget(max=10_000), affects_result=False
    )
    """Keep only this many checkpoints, besides the best and those from Save now. 0 keeps all."""
    keep_steps: int | None = setting(None, key="save_last_n_steps", gt=0, widget=None, affects_result=False)
    """Of the checkpoints saved by steps, delete those that are more than this many steps old."""
    keep_epochs: int | None = setting(None, key="save_last_n_epochs", gt=0, widget=None, affects_result=False)
    """Of the checkpoints saved by epochs, keep only this many."""
    state_minutes: float | None = setting(
        None,
        key="save_state_every_n_minutes",
        gt=0,
        allow_inf=True,
        widget=Widget(max=1440, step=0.1),
        affects_result=False,
    )
    """Save the state for resuming this often. 0 is every 5 minutes, or less often where saving is slow."""
    keep_state: bool = setting(True, affects_result=False)
    """Keep the `.state` file of a finished run, so that you can extend it with more steps."""


@dataclass(frozen=True)
class PreviewSettings(Every):
    """Sample images or videos that are generated during the run."""

    every_steps: int | None = _interval(key="sample_every_n_steps")
    """Generate previews after this many steps, as well as at the end."""
    every_epochs: int | None = _interval(key="sample_every_n_epochs")
    """Generate previews after this many epochs."""
    prompts: tuple[Prompt, ...] = setting(
        (), key="sample_prompts", custom_key=True, widget=Widget(custom=True), affects_result=False
    )
    """The prompts, one on each line. A run file names the file that has them."""
    at_start: bool = setting(True, key="sample_at_first", affects_result=False)
    """Also generate previews before the first step."""

    def __post_init__(self) -> None:
        self._check()
        is_finite = all(math.isfinite(prompt.scale + prompt.flow_shift) for prompt in self.prompts)
        require(is_finite, "A preview's scale and flow_shift must be finite numbers.")


@dataclass(frozen=True)
class ValidationSettings(Every):
    """When the validation loss is computed. With no interval, that is after each epoch."""

    every_steps: int | None = _interval(key="validate_every_n_steps")
    """Validate after this many steps, as well as at the start, at each checkpoint and at the end."""
    every_epochs: int | None = _interval(key="validate_every_n_epochs")
    """Validate after this many epochs."""
    most_batches: int | None = setting(
        None, key="max_validation_steps", gt=0, widget=Widget("max_batches", max=100_000), affects_result=False
    )
    """Use at most this many batches of the validation images. 0 uses all."""

    def is_due(self, step: int, per_epoch: int) -> bool:
        return super().is_due(step, per_epoch) if self.every_steps or self.every_epochs else step % per_epoch == 0


@dataclass(frozen=True)
class TrackerSettings(Settings):
    """Logging to TensorBoard and Weights & Biases."""

    trackers: str = setting(
        "none", key="log_with", choices=TRACKERS, widget=Widget("log_with", default="tensorboard"), affects_result=False
    )
    """Where to log. Each tracker needs its package."""
    folder: Path | None = setting(None, key="logging_dir", widget=None, affects_result=False)
    """The folder for the logs, by default `logs` beside the result. Without `log_with`, it turns TensorBoard on."""
    prefix: str = setting("", key="log_prefix", widget=None, affects_result=False)
    """Goes before the run's name in the logs."""
    project: str = setting(
        "anima", key="log_tracker_name", widget=Widget(parse=lambda name: name or "anima"), affects_result=False
    )
    """The project in Weights & Biases."""
    run_name: str = setting("", key="wandb_run_name", widget=None, affects_result=False)
    """The run's name in Weights & Biases."""
    offline: bool = setting(False, key="wandb_offline", widget=Widget(default=True), affects_result=False)
    """Off uploads the metrics and previews to your Weights & Biases account."""

    def __post_init__(self) -> None:
        self._check()
        require_file_name("log_prefix", f"{self.prefix}run")

    @property
    def is_in_use(self) -> bool:
        return self.trackers != "none"


@dataclass(frozen=True)
class TrainSettings(Settings):
    """The run's length, batch size and seed."""

    steps: int = setting(1600, key="max_train_steps", ge=1, widget=Widget(custom=True), affects_result=False)
    """The number of optimizer steps. Raising it later extends the run."""
    epochs: int | None = setting(None, key="max_train_epochs", ge=1, widget=Widget(custom=True), affects_result=False)
    """Train for this many passes over the dataset, in place of the steps."""
    batch_size: int = setting(1, key="train_batch_size", ge=1, widget=Widget(custom=True))
    """The number of images or clips that each process trains at once."""
    accumulation: int = setting(
        1, key="gradient_accumulation_steps", ge=1, widget=Widget(max=1024, node="Anima Optimizer Settings")
    )
    """Gradient accumulation: the batches in each step. It gives a larger batch's result in no more VRAM."""
    seed: int = setting(0, widget=Widget(custom=True))
    """Fixes the initial weights, the order of the images, the noise and the dropout."""
    lora: LoraSettings | None = field(default_factory=LoraSettings)
    """None trains the model's own weights."""
    optimizer: OptimizerSettings = field(default_factory=OptimizerSettings)
    noise: NoiseSettings = field(default_factory=NoiseSettings)
    memory: MemorySettings = field(default_factory=MemorySettings)
    output: OutputSettings = field(default_factory=OutputSettings)
    fine_tune: FineTuneSettings = field(default_factory=FineTuneSettings)
    saving: SaveSettings = field(default_factory=SaveSettings)
    previews: PreviewSettings = field(default_factory=PreviewSettings)
    validation: ValidationSettings = field(default_factory=ValidationSettings)
    tracking: TrackerSettings = field(default_factory=TrackerSettings)
    preservation: Preservation = field(default_factory=Preservation)
    evaluation: EvaluationSettings = field(default_factory=EvaluationSettings)
    text_encoder: TextEncoderTraining = field(default_factory=TextEncoderTraining)
    slider: Slider = field(default_factory=Slider)
    lllite: LLLiteSettings | None = None
    """Trains a ControlNet-LLLite. `lora` must then be None."""
    fast_sampling: FastSampling = field(default_factory=FastSampling)
    experts: ExpertSettings = field(default_factory=ExpertSettings)
    start_frame: StartFrame = field(default_factory=StartFrame)

    def _added_methods(self) -> list[Method]:
        return [part for part in vars(self).values() if isinstance(part, Method) and part.freezes_model]

    @property
    def method(self) -> Method:
        """What is trained. With nothing added to the model, that is its own weights."""
        return next(iter(self._added_methods()), self.fine_tune)

    @property
    def subjectless_kind(self) -> str | None:
        """What to call a run that learns no subject, and so has no trigger word and no likeness."""
        if self.slider.is_in_use:
            return "A slider"
        if self.method.learns_subject:
            return None
        return self.method.title[0].upper() + self.method.title[1:]

    def __post_init__(self) -> None:
        self._check()
        titles = [method.title for method in self._added_methods()]
        require(len(titles) < 2, f"A run trains {' or '.join(titles)}, and not both.")
        self._require_method_fits()
        self._require_one_purpose()
        self._require_rates()
        if self.memory.fused_backward:
            self._require_fusable()

    def _require_method_fits(self) -> None:
        method = self.method
        if method.freezes_model:
            require(
                self.fine_tune == FineTuneSettings(),
                "Learning rates by group and bf16 weights are for full fine-tunes, and this run trains an adapter.",
            )
        else:
            require(
                not self.memory.streamed_blocks and self.memory.quantize == OFF,
                "Only frozen weights can be swapped (blocks_to_swap) or quantized, and a full fine-tune trains them. "
                "It saves memory with bf16 weights, Adafactor and fused_backward_pass.",
            )
        if method.has_strength:
            return
        remedy = "Set network_module, or use Train Anima LoRA."
        require(not self.slider.is_in_use, f"A slider needs a LoRA. {remedy}")
        require(not self.text_encoder.is_in_use, f"train_text_encoder needs a LoRA. {remedy}")
        require(not self.experts.boundary, f"Both experts in one run need a LoRA. {remedy} Or train one at a time.")
        require(not self.optimizer.auto_rate, f'learning_rate = "auto" is for adapters. Give {method.title} a number.')
        require(
            not (self.preservation.weight and method.learns_subject),
            f"preservation_weight compares the model with and without its adapter, and {method.title} has none. "
            "Use regularisation images.",
        )

    def _require_one_purpose(self) -> None:
        require(
            not (self.experts.boundary and (self.slider.is_in_use or self.preservation.weight)),
            "Both experts in one run train a plain LoRA. For anything else, or preservation, train one at a time.",
        )
        require(not (self.start_frame.is_given and self.slider.is_in_use), "A slider cannot train image_to_video.")
        if kind := self.subjectless_kind:
            require(not self.preservation.weight, f"{kind} has no trigger word, so set preservation_weight to 0.")
            require(not self.evaluation.in_training, f"{kind} has no likeness to score. Turn scoring off.")

    def _require_rates(self) -> None:
        has_layer_rates = any(self.method.layer_rates.values())
        require(
            self.optimizer.learning_rate > 0 or has_layer_rates or self.optimizer.sets_own_rate,
            "The learning rate must be above 0, at least for some layers.",
        )
        if self.optimizer.auto_rate:
            require(
                not has_layer_rates,
                'With learning_rate = "auto", network_reg_lrs can only freeze layers, with a rate of 0.',
            )
            require(
                not self.text_encoder.is_in_use or self.text_encoder.rate is None,
                'With learning_rate = "auto", Qwen3 gets the measured rate too. Remove text_encoder_lr.',
            )

    def _require_fusable(self) -> None:
        require(
            not self.method.freezes_model,
            "fused_backward_pass is for full fine-tunes. An adapter's gradients are small.",
        )
        kind = KINDS[self.optimizer.kind]
        conflicts = {
            "accumulate gradients. Set the accumulation to 1": self.accumulation > 1,
            "clip by the norm of all gradients. Set max_grad_norm to 0": self.optimizer.max_grad_norm,
            "repeat a step that ran out of memory. Turn retry_out_of_memory off": self.memory.retry,
            f"work with {kind.title}, which looks at all layers together. Choose another optimizer": kind.all_at_once,
        }
        for conflict in (text for text, applies in conflicts.items() if applies):
            raise AnimaError(f"fused_backward_pass changes weights before the step is over, so it cannot {conflict}.")

    @property
    def load_options(self) -> LoadOptions:
        """How its results are drawn after training."""
        memory = self.memory
        return LoadOptions(memory.precision, memory.attention, memory.quantize, memory.limit, self.experts.boundary)

    @property
    def base_rate(self) -> float:
        """The learning rate of layers without their own. If the optimizer sets the rate, 0 does not freeze them."""
        return self.optimizer.learning_rate or float(self.optimizer.sets_own_rate)


METHODS: dict[str, type[Method]] = {
    group.name: group.type for group in groups_of(TrainSettings) if issubclass(group.type, Method)
}
"""Each method, by its field in `TrainSettings`."""
