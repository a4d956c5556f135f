"""A node pack that only the tests install, to look at what travels over a graph's edges."""

import dataclasses
import gc
import itertools
import json
import os
import sys

import comfy.clip_vision
import comfy.ops
import comfy.sd
import comfy.supported_models_base
import comfy.text_encoders.qwen3vl
import comfy.text_encoders.wan
import folder_paths
import torch
from safetensors.torch import load_file, save_file
from server import PromptServer

import nodes

from .surveys import remembering

gc.freeze()  # the host collects after each workflow, and would walk all that it has imported


async def _remember_surveys(app):
    for planner in [module for name, module in sys.modules.items() if name.endswith("training.memory.planner")]:
        planner.survey = remembering(planner.survey)


PromptServer.instance.app.on_startup.append(_remember_surveys)


def _is_meta(thing):
    """Remembered surveys keep their twins, which hold no memory."""
    return isinstance(thing, torch.nn.Module) and all(one.is_meta for one in thing.parameters())


def _tensors(value):
    if torch.is_tensor(value):
        return {"value": value}
    if isinstance(value, dict):
        return {key: tensor for key, tensor in value.items() if torch.is_tensor(tensor)}
    rows, extras = value[0]
    return {"rows": rows, **_tensors(extras)}


class Keep:
    """Saves an IMAGE, LATENT, CONDITIONING or LORA_MODEL."""

    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "run", True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"value": ("*", {}), "file": ("STRING", {})}}

    def run(self, value, file):
        tensors = {key: tensor.contiguous().clone() for key, tensor in _tensors(value).items()}
        save_file(tensors, os.path.join(folder_paths.get_output_directory(), file))
        return ()


class ShortOfMemory:
    """A MODEL that the host can load only a third of, as on a small GPU."""

    RETURN_TYPES, FUNCTION = ("MODEL",), "run"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL", {})}}

    def run(self, model):
        class Cramped(type(model)):
            def partially_load(self, device_to, extra_memory=0, **options):
                self.unpatch_model(self.offload_device)
                return super().partially_load(device_to, self.model_size() // 3, **options)

        cramped = model.clone()
        cramped.__class__ = Cramped
        return (cramped,)


class LoadState:
    """Reports how a MODEL is loaded, once `after` has been computed."""

    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "run", True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL", {}), "after": ("*", {})}}

    def run(self, model, after):
        state = {"partial": model.model.model_lowvram, "late_patches": model.model.lowvram_patch_counter}
        return {"ui": {"text": [json.dumps(state)]}}


class DynamicState:
    """Reports what DynamicVRAM holds of a MODEL, once `after` has been computed."""

    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "run", True
    INPUT_TYPES = LoadState.INPUT_TYPES

    def run(self, model, after):
        weights = model.model.parameters()
        state = {
            "is_dynamic": model.is_dynamic(),
            "is_mapped": any(hasattr(one.untyped_storage(), "_comfy_tensor_mmap_refs") for one in weights),
            "has_lazy_layers": comfy.ops.manual_cast.Linear(1, 1).weight is None,
            "vram": model.loaded_size(),
        }
        return {"ui": {"text": [json.dumps(state)]}}


class Tokenize:
    """The stock CLIP's tokens for a JSON list of prompts."""

    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "run", True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"clip": ("CLIP", {}), "texts": ("STRING", {})}}

    def run(self, clip, texts):
        return {"ui": {"text": [json.dumps([clip.tokenize(text) for text in json.loads(texts)])]}}


class AttentionPatch:
    """Adds the kind of patch that control nodes add."""

    RETURN_TYPES, FUNCTION = ("MODEL",), "run"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL", {})}}

    def run(self, model):
        patched = model.clone()
        patched.set_model_attn1_patch(lambda *args, **kwargs: {})
        return (patched,)


class TrainedTensors:
    """Counts what a training has left alive in the whole process."""

    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "run", True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"nonce": ("STRING", {})}}

    def run(self, nonce):
        layers = (thing for thing in gc.get_objects() if type(thing).__name__ in ("LoraLinear", "Master", "AnimaDiT"))
        return {"ui": {"text": [str(sum(not _is_meta(layer) for layer in layers))]}}


class RunsOutOfMemory:
    """Passes a MODEL on, and makes our trainer's forward passes fail as on a full GPU, from the third on."""

    RETURN_TYPES, FUNCTION = ("MODEL",), "run"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL", {}), "nonce": ("INT", {}), "times": ("INT", {"default": 1})}}

    def run(self, model, nonce, times):
        family = _ours("families.anima.family").ANIMA
        passes = itertools.count(1)

        def velocity(*args):
            if torch.is_grad_enabled() and not args[1].is_meta and (number := next(passes)) >= 3:
                if number == 2 + times:
                    del family.velocity
                raise torch.OutOfMemoryError
            return type(family).velocity(family, *args)

        family.velocity = velocity
        return (model,)


class WriteImageVae:
    """Saves a VAE with the layers of SD's or FLUX's, and random weights, into models/vae."""

    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "run", True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"channels": ("INT", {}), "file": ("STRING", {})}}

    def run(self, channels, file):
        hints = {"decoder.conv_in.weight": torch.zeros(512, channels, 3, 3)}
        hints["encoder.down.2.downsample.conv.weight"] = torch.zeros(512, 512, 3, 3)
        if channels == 4:
            hints["post_quant_conv.weight"] = torch.zeros(4, 4, 1, 1)
        generator, tensors = torch.Generator().manual_seed(channels), {}
        for key, like in comfy.sd.VAE(sd=hints).first_stage_model.state_dict().items():
            noise = torch.randn(like.shape, generator=generator) / like[0].numel() ** 0.5
            tensors[key] = (noise if like.ndim > 1 else noise / 10 + key.endswith("weight")).half()
        save_file(tensors, os.path.join(folder_paths.get_folder_paths("vae")[0], file))
        return ()


class SmallUmt5:
    """The host's own UMT5 CLIP with fewer and thinner layers. Its loader knows only the full size."""

    RETURN_TYPES, FUNCTION = ("CLIP",), "run"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"clip_name": ("STRING", {}), "sizes": ("STRING", {})}}

    def run(self, clip_name, sizes):
        tensors, wan = load_file(folder_paths.get_full_path("text_encoders", clip_name)), comfy.text_encoders.wan
        target = comfy.supported_models_base.ClipTarget(wan.WanT5Tokenizer, wan.te(dtype_t5=torch.bfloat16))
        options = {"umt5xxl_model_config": json.loads(sizes)}
        tokenizer = {"spiece_model": tensors["spiece_model"]}
        return (comfy.sd.CLIP(target, tokenizer_data=tokenizer, state_dict=[tensors], model_options=options),)


class SmallClipVision:
    """Likewise for CLIP ViT-H."""

    RETURN_TYPES, FUNCTION = ("CLIP_VISION",), "run"
    INPUT_TYPES = SmallUmt5.INPUT_TYPES

    def run(self, clip_name, sizes):
        with open(os.path.join(os.path.dirname(comfy.sd.__file__), "clip_vision_config_h.json")) as file:
            model = comfy.clip_vision.ClipVisionModel(json.load(file) | json.loads(sizes))
        assert not model.load_sd(load_file(folder_paths.get_full_path("clip_vision", clip_name)))[0]
        return (model,)


class SmallQwen3Vl:
    """The host's own Qwen3-VL CLIP, with a thin language model and made-up weights."""

    RETURN_TYPES, FUNCTION = ("CLIP",), "run"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {}}

    def run(self):
        qwen, kind, generator = comfy.text_encoders.qwen3vl, "qwen3vl_4b", torch.Generator().manual_seed(0)
        target = comfy.supported_models_base.ClipTarget(qwen.tokenizer(kind), qwen.te(model_type=kind))
        sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 4}
        clip = comfy.sd.CLIP(target, model_options={f"{kind}_model_config": sizes})
        for key, values in clip.cond_stage_model.state_dict().items():
            values.copy_(torch.randn(values.shape, generator=generator) / 10 + ("norm" in key and "weight" in key))
        return (clip,)


class SharedShare:
    """Reports how much of a MODEL's training copy would lie in the host's own memory."""

    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "run", True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL", {})}}

    def run(self, model):
        bridge = _ours(".nodes.host.weights")
        family, weights = bridge.opened_model(model)
        copy = family.load_quantized(family.stored_for(weights, torch.float32, torch.device("cpu")), "off")
        places = {getattr(p, "_qdata", p).data_ptr() for p in model.model.parameters()}
        sizes = [(p.nbytes, p.data_ptr() in places) for p in copy.parameters()]
        return {"ui": {"text": [str(sum(size for size, shared in sizes if shared) / sum(size for size, _ in sizes))]}}


def _ours(ending):
    return next(module for name, module in sys.modules.items() if name.endswith(ending))


class QuickDoctor:
    """Makes the doctor's made-up model narrow, so that it takes seconds."""

    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "run", True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"sizes": ("STRING", {})}}

    def run(self, sizes):
        synthetic, config, sizes = _ours("doctor.synthetic"), _ours("families.anima.config"), json.loads(sizes)
        adapter = config.AdapterConfig(**sizes["config"].pop("adapter"))
        sizes["config"] = config.AnimaConfig(**sizes["config"], adapter=adapter)
        synthetic.ON_A_CPU = synthetic.ON_A_GPU = synthetic.Sizes(**sizes)
        return ()


class NeedMore:
    """Makes one of our features need one more name of a module, as a later host would seem. No name undoes that."""

    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "run", True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": dict.fromkeys(("feature", "module", "need"), ("STRING", {}))}

    def run(self, feature, module, need):
        age = _ours("nodes.host.age")
        feature = getattr(age, feature)
        feature.faults = age.Feature(feature.title, feature.needs | {module: need}).faults
        return ()


class GpuState:
    """Reports what a job must leave as it found it, and what our back end answers."""

    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "run", True
    INPUT_TYPES = TrainedTensors.INPUT_TYPES

    def run(self, nonce):
        backend = _ours("runtime.devices").backend_of("cuda")
        state = {
            "is_capped": torch.cuda.get_per_process_memory_fraction(0) < 1,
            "half_sums": [
                torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed(),
                torch.backends.cuda.matmul.allow_fp16_accumulation,
            ],
            "free": backend.free_memory() + backend.allocated_memory(),
            "pinned_limit": backend.pinned_limit(),
            "dtype": str(backend.auto_dtype()),
        }
        return {"ui": {"text": [json.dumps(state)]}}


class ChangedSettings:
    """Lists the settings that a settings node changes in a trainer."""

    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "run", True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"value": ("*", {}), **dict.fromkeys(("trainer", "socket", "widgets"), ("STRING", {}))}}

    def run(self, value, trainer, socket, widgets):
        node, inputs = nodes.NODE_CLASS_MAPPINGS[trainer], json.loads(widgets)
        without, with_node = (dict(_flat(node.settings(**inputs, **more))) for more in ({}, {socket: value}))
        return {"ui": {"text": [json.dumps([name for name in with_node if with_node[name] != without.get(name)])]}}


def _flat(settings, prefix=""):
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if dataclasses.is_dataclass(value):
            yield from _flat(value, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, value


NODE_CLASS_MAPPINGS = {
    f"Probe{node.__name__}": node
    for node in (
        Keep,
        ShortOfMemory,
        LoadState,
        DynamicState,
        Tokenize,
        AttentionPatch,
        TrainedTensors,
        RunsOutOfMemory,
        WriteImageVae,
        SmallUmt5,
        SmallClipVision,
        SmallQwen3Vl,
        SharedShare,
        QuickDoctor,
        NeedMore,
        GpuState,
        ChangedSettings,
    )
}
