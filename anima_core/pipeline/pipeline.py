"""`Models` with any results applied. It is the one way to draw."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from ..base.callbacks import QUIET, Observer, ignore, stop_if_asked
from ..base.encoders import Control, ControlEncoder
from ..base.messages import say
from ..data.sources.dataset import Dataset
from ..families.generate import sampling_memory
from ..methods.contract import Applied, Method, Patches, method_of
from ..methods.lora.applying import with_adapters
from ..methods.lora.layers import attached
from ..methods.lora.strengths import Strengths
from ..runtime.attention import choose_kernel, use_kernel
from ..runtime.experts import Experts
from ..runtime.fitting import fitted_to
from ..runtime.precision import compute_dtype
from ..runtime.quantizing import require_quantization
from ..weights.metadata import BOUNDARY_KEY
from ..weights.tensor_file import open_weights
from .controls import ControlKey, control_key, encode_controls
from .denoiser import Denoiser, EncodedPrompts, latents_for
from .model_files import LoadOptions
from .models import Models
from .prompts import Prompt


@dataclass(frozen=True)
class Pipeline:
    models: Models
    options: LoadOptions = LoadOptions()
    default_image: Dataset | Image.Image | None = None
    """Gives the start image or control image of prompts that name none."""
    results: tuple[Applied, ...] = ()
    _controls: dict[str, dict[ControlKey, Control]] = field(default_factory=dict)
    """What it has encoded, by the encoder. The pipelines that are made from this one share it."""

    def with_result(
        self, path: Path, strength: float = 1.0, rules: str = "", made_for: int = 0, method: type[Method] | None = None
    ) -> Pipeline:
        """Add a LoRA, an LLLite or a fine-tune. `rules` are a LoRA's strengths by block, such as `0-13=0.5`."""
        return replace(self, results=(*self.results, Applied(path, Strengths(strength, rules), made_for, method)))

    @property
    def needs_image(self) -> bool:
        return self.models.takes_control or self._patches(ignore).control is not None

    def draw(self, prompts: Sequence[Prompt], observer: Observer = QUIET) -> Iterator[Tensor]:
        """Give each prompt's `[3, frames, H, W]` pixels in -1..1."""
        for latents in self.sample(prompts, observer):
            stop_if_asked(observer)
            yield self.models.decoder(latents)

    def sample(self, prompts: Sequence[Prompt], observer: Observer = QUIET, batched: bool = False) -> list[Tensor]:
        """Sample each prompt's normalised latents. Prompts need a size, as `shaped` gives them.

        `batched` prompts differ only in their texts, and share their seed as a batch in ComfyUI does.
        """
        models = self.models
        require_quantization(self.options.quantize, models.device)
        dtype = compute_dtype(self.options.precision, models.device)
        batches = [prompts] if batched else [[prompt] for prompt in prompts]
        largest = max((latents_for(models.family, batch) for batch in batches), key=Tensor.numel)
        patches = self._patches(observer.note)
        with models.encoding(self.options.limit):
            _ = models.decoder  # a missing VAE is refused before the slow sampling
            controls = self._encode_controls(prompts, patches.control, observer.note)
            encoded = EncodedPrompts(models.encode_prompts(prompts, patches.adapters), controls)

        def sample_all() -> list[Tensor]:
            with self._loaded(patches, largest, dtype, observer) as denoiser:
                return [item[None] for batch in batches for item in encoded.sample(denoiser, batch, observer)]

        with models.denoising(self.options.limit, observer.note):
            return sample_all()  # the model goes with that frame, before the device is given back

    def _patches(self, note: Callable[[str], None]) -> Patches:
        patches = Patches(self.models.family, self.models.skeleton, note)
        for applied in self.results:
            stored = open_weights(applied.path)
            (applied.method or method_of(stored)).load(applied, patches)
            if BOUNDARY_KEY in stored.metadata and not self.models.has_experts:
                note("This LoRA was trained on two experts, and is drawn with one. Give the high-noise model too.")
        return patches

    def _encode_controls(
        self, prompts: Sequence[Prompt], own: ControlEncoder | None, note: Callable[[str], None]
    ) -> dict[ControlKey, Control]:
        """`own` is the control encoder of a result."""
        models = self.models
        if not (own or models.takes_control):
            has_image = isinstance(self.default_image, Image.Image)
            prompts = [prompt for prompt in prompts if prompt.image_path or has_image]
            if prompts and not models.family.may_take_start_image:
                return {}
        known = self._controls.setdefault(own.identity if own else "", {})
        if missing := [prompt for prompt in prompts if control_key(prompt) not in known]:
            known |= encode_controls(missing, self.default_image, own or models.control_encoder(), note)
        return {key: known[key] for key in map(control_key, prompts)}

    @contextmanager
    def _loaded(self, patches: Patches, latents: Tensor, dtype: torch.dtype, observer: Observer) -> Iterator[Denoiser]:
        """Keep as much of the model on the device as leaves room to sample such latents."""
        family = self.models.family
        device = self.models.device
        loaded = []
        for base in [patches.checkpoint] if patches.checkpoint else self.models.denoisers():
            stored = family.stored_for(base, dtype, device)
            weights, unmerged = with_adapters(family, stored, patches.skeleton, patches.adapters, dtype)
            loaded.append(family.load_quantized(weights, self.options.quantize, "cpu", observer))
        model = loaded[0]
        experts = None
        if len(loaded) > 1:
            experts = Experts(model, loaded[1], self.options.boundary or family.expert_boundary(model))
        blocks = family.blocks(model)
        use_kernel(blocks, choose_kernel(self.options.attention, device, dtype, False, observer.note))
        working = sampling_memory(family, model, latents.shape, dtype, together=False)
        with ExitStack() as stack:
            stack.enter_context(attached(model, unmerged))
            for attach in patches.modules:
                stack.enter_context(attach(model))
            arrangement = stack.enter_context(fitted_to(device, model, blocks, working))
            if experts:
                experts.exchanging = arrangement.exchanging_weights
            if streamed := arrangement.plan.streamed:
                observer.note(
                    say(
                        "The model does not fit in VRAM, so {streamed} of its blocks are streamed from RAM.",
                        streamed=streamed,
                    )
                )
            yield Denoiser(family, model, device, dtype, experts)
