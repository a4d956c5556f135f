"""Qwen3, through `transformers`, from a single file or a Hugging Face folder."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ...base.callbacks import QUIET, Observer
from ...base.encoders import EncodedText, Tokenize
from ...base.errors import AnimaError, require
from ...base.hashing import key_of
from ...runtime.activations.recomputing import replayed
from ...runtime.layers import Linear, use_own_linears
from ...runtime.quantizing import OFF, fill_quantized
from ...runtime.transfer import send
from ...weights.all_in_one import QWEN3, component_of
from ...weights.lazy import Weights
from ...weights.pretrained import open_pretrained
from ...weights.scaled import unpacked
from ..positions import rotate, rotation, rotation_matrices
from ..tokens import EPSILON
from .context import HIDDEN, IDS, QWEN_IDS, WEIGHTS
from .tokenizers import Tokenizers, find_tokenizers

THETA = 1e6


def build_qwen3(theta: float = THETA, epsilon: float = EPSILON, **sizes: int) -> Any:
    """Build a `Qwen3Model` whose layers compute in their input's dtype. `sizes` go to `Qwen3Config`."""
    from transformers import Qwen3Config, Qwen3Model

    # transformers 4 calls the field rope_theta, and 5 has moved it into rope_parameters.
    moved = getattr(Qwen3Config(), "rope_parameters", None) is not None
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": theta}} if moved else {"rope_theta": theta}
    fields: dict[str, Any] = {**sizes, **rope, "rms_norm_eps": epsilon, "use_cache": False}
    model: Any = Qwen3Model(Qwen3Config(**fields))
    with torch.device("cpu"):  # the frequencies are in no file, so they must not stay on the meta device
        model.rotary_emb = type(model.rotary_emb)(model.config)
    taken = float(model.rotary_emb.inv_freq[1]) ** (-sizes["head_dim"] / 2)
    require(abs(taken / theta - 1) < 1e-3, f"This version of transformers ignored Qwen3's RoPE theta of {theta:g}.")
    use_own_linears(model)
    return model


def _open(path: Path) -> tuple[Weights, float, float]:
    """Return the weights, the RoPE theta and the norm epsilon."""
    weights, config = open_pretrained(path)
    try:
        theta = (config.get("rope_parameters") or config).get("rope_theta", THETA)
        return weights, float(theta), float(config.get("rms_norm_eps", EPSILON))
    except (ValueError, TypeError, AttributeError) as error:
        raise AnimaError(f"{path / 'config.json'} is not a model's JSON configuration: {error}") from error


def load_qwen3(path: Path, device: torch.device | str, observer: Observer = QUIET) -> tuple[Any, Weights]:
    stored, theta, epsilon = _open(path)
    stored = unpacked(component_of(stored, QWEN3))
    prefix = stored.prefix_of("layers.0.self_attn.q_norm.weight")
    if prefix is None:
        stored.refuse("a Qwen3 text encoder")
    weights = stored.renamed(lambda key: None if key.endswith("lm_head.weight") else key.removeprefix(prefix))
    vocabulary, width = weights.shape("embed_tokens.weight")
    head_width = weights.shape("layers.0.self_attn.q_norm.weight", 1)[0]
    with torch.device("meta"):
        model = build_qwen3(
            theta,
            epsilon,
            vocab_size=vocabulary,
            hidden_size=width,
            intermediate_size=weights.shape("layers.0.mlp.up_proj.weight")[0],
            num_hidden_layers=weights.depth("layers."),
            num_attention_heads=weights.shape("layers.0.self_attn.q_proj.weight")[0] // head_width,
            num_key_value_heads=weights.shape("layers.0.self_attn.k_proj.weight")[0] // head_width,
            head_dim=head_width,
        )
    weights.require_fit(model)
    weights.fill(model, device, observer)
    return model.to(device), weights


def quantizable(qwen3: Any) -> list[str]:
    """List the linear layers of all blocks but the first and the last."""
    inner = list(enumerate(qwen3.layers))[1:-1]
    return [f"layers.{n}.{path}" for n, block in inner for path, m in block.named_modules() if isinstance(m, Linear)]


def hidden_states(qwen3: Any, rows: Sequence[Sequence[int]]) -> list[Tensor]:
    """The last hidden state of each row of ids, computed in fp32.

    The model is causal, so padding on the right changes nothing before it and needs no mask.
    """
    ids = pad_sequence([torch.tensor(row) for row in rows], batch_first=True).to(qwen3.embed_tokens.weight.device)
    hidden = qwen3(inputs_embeds=qwen3.embed_tokens(ids).float()).last_hidden_state.cpu()
    return [states[: len(row)].clone() for states, row in zip(hidden, rows, strict=True)]


def _layer(layer: Any, x: Tensor, turns: Tensor) -> Tensor:
    attention = layer.self_attn
    normed = layer.input_layernorm(x)
    projections = attention.q_proj, attention.k_proj, attention.v_proj
    q, k, v = (projection(normed).unflatten(-1, (-1, attention.head_dim)) for projection in projections)
    q, k = rotate(attention.q_norm(q), turns), rotate(attention.k_norm(k), turns)
    q, k, v = [part.repeat_interleave(q.shape[2] // part.shape[2], dim=2).transpose(1, 2) for part in (q, k, v)]
    x = x + attention.o_proj(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
    return x + layer.mlp(layer.post_attention_layernorm(x))


def encoded_again(qwen3: Any, texts: Sequence[EncodedText], device: torch.device) -> list[EncodedText]:
    """Replace the texts' states by those that Qwen3 gives now, in fp32 and with gradients.

    Its layers are checkpointed. transformers' own forward pass reads values, which the memory planner cannot give it.
    """
    rows = [text[QWEN_IDS][: len(text[HIDDEN])] for text in texts]  # the states have been through the token limit
    x = qwen3.embed_tokens(send(pad_sequence(rows, batch_first=True), device)).float()
    positions = torch.arange(x.shape[1], device=device, dtype=torch.float32)
    turns = rotation_matrices(rotation(torch.outer(positions, qwen3.rotary_emb.inv_freq)), x.dtype)
    for run in (partial(_layer, layer) for layer in qwen3.layers):
        x = replayed(run, (x, turns)) if torch.is_grad_enabled() else run(x, turns)
    states = qwen3.norm(x)
    return [text | {HIDDEN: own[: len(row)]} for text, own, row in zip(texts, states, rows, strict=True)]


class Qwen3Encoder:
    """Anima's `TextEncoder`. Its results come before the LLM adapter, which is part of the DiT."""

    def __init__(self, model: Any, tokenizers: Tokenizers, quantization: str = OFF) -> None:
        self.model = model
        self.tokenizers = tokenizers
        self.quantization = quantization

    @classmethod
    def load(
        cls,
        path: Path,
        device: torch.device | str = "cpu",
        tokenizers: Mapping[str, Path | None] | None = None,
        fallbacks: Mapping[str, Path] | None = None,
        observer: Observer = QUIET,
    ) -> Qwen3Encoder:
        """Load the encoder. `tokenizers` and `fallbacks` map "qwen3" and "t5" to folders; see `find_tokenizers`."""
        model, weights = load_qwen3(path, device, observer)
        rows = model.config.vocab_size
        return cls(model, find_tokenizers(path, weights.metadata, rows, tokenizers or {}, fallbacks or {}))

    def _remade(
        self, change: Callable[[Weights], Weights], kind: str, device: torch.device | str, observer: Observer
    ) -> Qwen3Encoder:
        parameters = dict(self.model.named_parameters())
        model = copy.deepcopy(self.model, {id(parameter): parameter for parameter in parameters.values()})
        stored = Weights("The text encoder", Weights.of(parameters).entries, lambda key: parameters[key].detach().cpu())
        for layer in (layer for layer in model.modules() if isinstance(layer, Linear)):
            layer.weight_scale = None
        fill_quantized(model, change(unpacked(stored)), quantizable(model), kind, device, observer)
        return Qwen3Encoder(model.to(device), self.tokenizers, kind)

    def changed(self, change: Callable[[Weights], Weights]) -> Qwen3Encoder:
        """Return a copy with changed weights. It shares the unchanged, unquantized ones with this encoder."""
        return self._remade(change, self.quantization, self.model.embed_tokens.weight.device, QUIET)

    def quantized(self, kind: str, device: torch.device | str, observer: Observer = QUIET) -> Qwen3Encoder:
        return self._remade(lambda weights: weights, kind, device, observer)

    def trainable(self) -> tuple[Any, Tokenize]:
        """Copy the network into RAM, sharing the weights that are there already."""
        tokenizers = self.tokenizers
        network = self._remade(lambda weights: weights, self.quantization, "cpu", QUIET)
        for module in network.model.modules():  # autograd refuses to save a weight that was loaded in inference mode
            if hasattr(module, "variance_epsilon"):
                module.weight = torch.nn.Parameter(module.weight.clone(), requires_grad=False)
        return network.model, lambda text, literal: {QWEN_IDS: torch.tensor(tokenizers(text, literal=literal).qwen3)}

    @cached_property
    def identity(self) -> str:
        tensors = {**self.model.state_dict(), "frequencies": self.model.rotary_emb.inv_freq}
        return key_of("qwen3", Weights.of(tensors).digest(), self.model.config.rms_norm_eps, self.tokenizers.identity)

    @torch.no_grad()
    def encode(self, texts: Sequence[str], *, literal: bool) -> list[EncodedText]:
        tokens = [self.tokenizers(text, literal=literal) for text in texts]
        return [
            {HIDDEN: hidden, IDS: torch.tensor(t.t5, dtype=torch.int32), WEIGHTS: torch.tensor(t.t5_weights)}
            for hidden, t in zip(hidden_states(self.model, [t.qwen3 for t in tokens]), tokens, strict=True)
        ]
