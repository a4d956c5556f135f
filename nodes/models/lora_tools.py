"""The nodes that convert, remap, resize, blend, extract and merge LoRAs. They never overwrite a file."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from comfy_api.latest import io

from ...anima_core.jobs import lora as lora_jobs
from ...anima_core.jobs.blending import Ingredient, blend
from ...anima_core.methods.lora.editing import Budget
from ...anima_core.methods.lora.keys import KEY_STYLES
from ...anima_core.methods.lora.strengths import Strengths
from ...anima_core.runs.lora_file import LoraFile
from ...anima_core.runtime.precision import DTYPES
from ...anima_core.weights.tensor_file import open_weights
from .. import sockets
from ..host import fingerprints, paths
from ..host.device import training_device
from ..host.progress import NodeObserver
from ..host.queueing import refusal, validate_or_raise
from ..host.results import ResultName, lora_file, name_for_loaders
from ..host.weights import metadata_of_model, opened_model
from ..widgets import combo_input, float_input, int_input, text_input
from .loras import CATEGORY, check_strengths, lora_fingerprint, lora_input, made_for_input, opened, strength_inputs

_ALIASES = {
    "Convert": ["lora keys", "kohya", "diffusers", "peft"],
    "Remap": ["40 blocks", "28 blocks", "52 blocks", "deeper model"],
    "Resize": ["reduce rank", "shrink lora", "svd"],
    "Blend": ["merge loras", "combine loras", "subtract lora", "bake block weights"],
    "Extract": ["model difference", "checkpoint to lora", "svd"],
}
_NONE = "none"
_FURTHER = (2, 3)
_made = fingerprints.Ledger()


def _stem(lora_name: str) -> str:
    return lora_file(lora_name).path.stem


def _name_input(folder: str) -> Any:
    return text_input("name", f"The file name in output/{folder}. Empty picks one. A name that is taken gets a number.")


def _budget_inputs(rank: int) -> list[Any]:
    keep = "Each layer gets the lowest rank that keeps this share of its change. 1 always uses the full rank."
    return [int_input("rank", rank, 1, 1024, "The highest rank."), float_input("keep", 1, 0.01, 1, keep, 0.001)]


def _schema(verb: str, description: str, inputs: list[Any], precision: str = "bf16") -> io.Schema:
    return io.Schema(
        node_id=f"Anima{verb}LoRA",
        display_name=f"{verb} Anima LoRA",
        category=CATEGORY,
        description=description,
        search_aliases=_ALIASES[verb],
        inputs=[
            *inputs,
            _name_input("loras"),
            combo_input("key_style", KEY_STYLES, "ComfyUI loads both. Some other programs need kohya."),
            combo_input("precision", DTYPES, "fp32 doubles the file's size.", precision),
        ],
        outputs=[
            io.LoraModel.Output(display_name="lora", tooltip="For the stock nodes that apply or save a LoRA."),
            io.String.Output(display_name="file_name", tooltip="The name that LoRA loaders list."),
            io.AnyType.Output(display_name="lora_name", tooltip="For the lora_name input of any loader or tool."),
        ],
        is_output_node=True,
    )


def _target(result: ResultName, key_style: str, precision: str) -> lora_jobs.Target:
    return lora_jobs.Target(result.path, key_style, precision, result.choose)


def _output(result: ResultName, name: str, report: str, observer: NodeObserver) -> io.NodeOutput:
    path = result.path
    _made.record([path], name)
    listed = name_for_loaders(LoraFile(path))
    return io.NodeOutput(open_weights(path).tensors(), listed, listed, ui=observer.report(report))


class _MakesFiles(io.ComfyNode):
    @classmethod
    def fingerprint_inputs(cls, lora_name: str | None = None, name: str | None = None, **_: Any) -> str:
        return f"{lora_fingerprint(lora_name)} {_made.fingerprint(name)}"

    @classmethod
    def validate_inputs(cls, name: str | None = None) -> bool | str:
        return validate_or_raise(check_strengths) and refusal(
            lambda node: ResultName("loras", node.value("name"), "derived")
        )


class AnimaConvertLoRA(_MakesFiles):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return _schema("Convert", "Writes a LoRA of any key style with keys that ComfyUI loads.", [lora_input()])

    @classmethod
    def execute(cls, lora_name: str, name: str, **file: str) -> io.NodeOutput:
        result = ResultName("loras", name, f"{_stem(lora_name)}_{file['key_style']}")
        return _output(result, name, lora_jobs.convert(*opened(lora_name), _target(result, **file)), NodeObserver())


class AnimaRemapLoRA(_MakesFiles):
    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [
            lora_input(),
            int_input("to_blocks", 40, 1, 999, "The other model's number of blocks."),
            made_for_input(),
        ]
        return _schema("Remap", "Moves a LoRA onto the same layers in the model of 28, 40 or 52 blocks.", inputs)

    @classmethod
    def execute(cls, lora_name: str, to_blocks: int, made_for: int, name: str, **file: str) -> io.NodeOutput:
        result = ResultName("loras", name, f"{_stem(lora_name)}_{to_blocks}_blocks")
        report = lora_jobs.remap(*opened(lora_name), _target(result, **file), to_blocks, made_for)
        return _output(result, name, report, NodeObserver())


class AnimaResizeLoRA(_MakesFiles):
    @classmethod
    def define_schema(cls) -> io.Schema:
        description = "Reduces a LoRA's rank, and says how much of its change is left."
        return _schema("Resize", description, [lora_input(), *_budget_inputs(16)])

    @classmethod
    def execute(cls, lora_name: str, rank: int, keep: float, name: str, **file: str) -> io.NodeOutput:
        observer = NodeObserver()
        result = ResultName("loras", name, _stem(lora_name), with_rank=True)
        report = lora_jobs.resize(*opened(lora_name), _target(result, **file), Budget(rank, keep), observer)
        return _output(result, name, report, observer)


class AnimaBlendLoRA(_MakesFiles):
    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [lora_input(), *strength_inputs()[:2]]
        for number in _FURTHER:
            inputs += [
                combo_input(f"lora_{number}", [_NONE, *paths.model_names("loras")], "A further LoRA."),
                float_input(f"strength_{number}", 1, -100, 100, "Below 0, it is subtracted."),
                text_input(f"block_strengths_{number}", "Its multipliers for blocks and groups of layers."),
            ]
        inputs += [
            int_input("rank", 0, 0, 1024, "Cut the result to this rank. 0 keeps it exact."),
            io.Model.Input("model", optional=True, tooltip="The base model, which a DoRA needs."),
        ]
        description = "Saves one LoRA that equals up to three, each at its strength and with its block strengths."
        return _schema("Blend", description, inputs, "fp32")

    @classmethod
    def fingerprint_inputs(cls, lora_name: str | None = None, name: str | None = None, **inputs: Any) -> str:
        others = (inputs.get(f"lora_{number}") for number in _FURTHER)
        own = [lora_fingerprint(one) for one in (lora_name, *others) if one != _NONE]
        return f"{own} {_made.fingerprint(name)}"

    @classmethod
    def execute(cls, lora_name: str, rank: int, name: str, model: Any = None, **inputs: Any) -> io.NodeOutput:
        observer = NodeObserver()
        chosen = {"": lora_name} | {f"_{number}": inputs[f"lora_{number}"] for number in _FURTHER}
        ingredients = [
            Ingredient(lora_file(one).path, Strengths(inputs[f"strength{end}"], inputs[f"block_strengths{end}"]))
            for end, one in chosen.items()
            if one != _NONE
        ]
        result = ResultName("loras", name, f"{_stem(lora_name)}_blend")
        target = _target(result, inputs["key_style"], inputs["precision"])
        base = None if model is None else opened_model(model, DTYPES["fp32"])[1]
        return _output(result, name, blend(ingredients, target, rank, base, observer), observer)


class AnimaExtractLoRA(_MakesFiles):
    @classmethod
    def define_schema(cls) -> io.Schema:
        models = [
            io.Model.Input("base", tooltip="The model that the LoRA will be for."),
            io.Model.Input("tuned", tooltip="A fine-tune of it, or it with LoRAs applied."),
        ]
        return _schema("Extract", "Makes a LoRA of the difference between two models.", [*models, *_budget_inputs(32)])

    @classmethod
    def execute(cls, base: Any, tuned: Any, rank: int, keep: float, name: str, **file: str) -> io.NodeOutput:
        observer = NodeObserver()
        result = ResultName("loras", name, "extracted")
        target = _target(result, **file)
        with training_device() as device:
            family, before = opened_model(base, DTYPES["fp32"] if base.patches else None)
            after = opened_model(tuned, DTYPES["fp32"] if tuned.patches else None)[1]
            after = replace(after, metadata=metadata_of_model(tuned))
            report = lora_jobs.extract(family, before, after, target, Budget(rank, keep), device, observer)
        return _output(result, name, report, observer)


class AnimaMergeLoRA(_MakesFiles):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="AnimaMergeLoRA",
            display_name="Merge Anima LoRA",
            category=CATEGORY,
            search_aliases=["bake lora", "merge into checkpoint"],
            description="Saves a checkpoint with a LoRA merged in, as a file that either loader takes.",
            inputs=[
                sockets.model_input(),
                lora_input(),
                *strength_inputs(),
                _name_input("diffusion_models"),
                combo_input("precision", DTYPES, "The published models are bf16.", "bf16"),
            ],
            outputs=[
                io.String.Output(display_name="file_name", tooltip="The name that the loaders list."),
                io.AnyType.Output(display_name="model_name", tooltip="For a loader's input that chooses the model."),
            ],
            is_output_node=True,
        )

    @classmethod
    def execute(
        cls, model: Any, lora_name: str, strength: float, block_strengths: str, made_for: int, name: str, precision: str
    ) -> io.NodeOutput:
        observer = NodeObserver()
        result = ResultName("diffusion_models", name, f"{_stem(lora_name)}_merged")
        family, base = opened_model(model, DTYPES["fp32"])
        strengths = Strengths(strength, block_strengths)
        file = opened(lora_name)[0]
        target = lora_jobs.Target(result.path, precision=precision, choose_path=result.choose)
        report = lora_jobs.merge(family, base, file, strengths, target, observer, made_for)
        _made.record([result.path], name)
        return io.NodeOutput(result.path.name, result.path.name, ui=observer.report(report))
