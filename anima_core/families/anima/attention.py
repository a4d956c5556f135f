"""Attention with per-head norms and rotary positions, as both the DiT and the LLM adapter use it."""

from __future__ import annotations

from torch import Tensor, nn

from ...runtime.activations.recomputing import recompute
from ...runtime.attention import Attend
from ...runtime.layers import Layers
from ...runtime.lora_matmul import linears
from ..positions import rotate
from ..tokens import EPSILON


def _norm_and_rotate(x: Tensor, norm: nn.Module, by: Tensor | None) -> Tensor:
    return rotate(norm(x), by)


class Attention(nn.Module):
    def __init__(self, width: int, source_width: int, head_width: int, output_name: str, layers: Layers) -> None:
        super().__init__()
        self.head_width = head_width
        self.output_name = output_name
        self.q_proj = layers.linear(width, width, bias=False)
        self.k_proj = layers.linear(source_width, width, bias=False)
        self.v_proj = layers.linear(source_width, width, bias=False)
        self.q_norm = layers.rms_norm(head_width, eps=EPSILON)
        self.k_norm = layers.rms_norm(head_width, eps=EPSILON)
        self.attend = Attend()
        self.add_module(output_name, layers.linear(width, width, bias=False))

    def forward(
        self,
        x: Tensor,
        source: Tensor,
        mask: Tensor | None = None,
        x_rotation: Tensor | None = None,
        source_rotation: Tensor | None = None,
        memo: list[Tensor] | None = None,
    ) -> Tensor:
        """Attend from `x` to `source`. `mask` is `[B, source tokens]`: true for real tokens, or an additive bias.

        The rotations are from `rotation_matrices`. `memo` is a key-value cache:
        an empty list is filled, and a filled one is used.
        """
        if x is source:
            q, k, v = linears(x, self.q_proj, self.k_proj, self.v_proj)
        else:
            q = self.q_proj(x)
            k, v = memo or linears(source, self.k_proj, self.v_proj)
        heads = (-1, self.head_width)
        q = recompute(_norm_and_rotate, q.unflatten(-1, heads), self.q_norm, x_rotation)
        if not memo:
            k = recompute(_norm_and_rotate, k.unflatten(-1, heads), self.k_norm, source_rotation)
            v = v.unflatten(-1, heads)
        if memo is not None:
            memo[:] = k, v
        # Attention to a text's few keys costs so little that its output is not worth keeping.
        mixed = self.attend(q, k, v, mask) if x is source else recompute(self.attend, q, k, v, mask)
        return getattr(self, self.output_name)(mixed.flatten(2))
