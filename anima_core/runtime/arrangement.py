"""Applies a memory plan to a model. The plan can be changed between steps."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..base.callbacks import QUIET
from ..base.errors import cleaning_up
from . import transfer
from .activations.checkpointing import wrapped
from .activations.offloading import Offloader
from .activations.recomputing import Work, keep_on_device, lean, replayed
from .compiling import Compiler, lasting_cache
from .memory import is_out_of_memory
from .plans import LEAN, OFFLOADED, WHOLE, MemoryPlan
from .streaming import Streamer, spread, streamable


def keeping(how: str, work: Work, args: Sequence[Any], offloader: Offloader | None = None) -> Tensor:
    """Run a block, saving its activations in the way that `how` names."""
    if how == WHOLE:
        return work(*args)
    if how == LEAN:
        return lean(work, args)
    return replayed(work, args, offloader.keep if offloader and how == OFFLOADED else keep_on_device)


class Arrangement:
    """Wraps a model's blocks with checkpointing, offloading, weight streaming and compiling.

    A block takes the hidden states as its first argument, and returns them. `text_parts` are frozen modules that run
    seldom, and never with gradients.
    """

    def __init__(
        self,
        model: nn.Module,
        blocks: Sequence[nn.Module],
        device: torch.device,
        text_parts: Sequence[nn.Module] = (),
        compiler: Compiler | None = None,
        note: Callable[[str], None] = QUIET.note,
    ) -> None:
        self.model = model
        self.blocks = blocks
        self.text_parts = text_parts
        self.device = device
        self.plan = MemoryPlan()
        self.compiler = compiler
        self._trains = [any(parameter.requires_grad for parameter in block.parameters()) for block in blocks]
        self.transfers = transfer.TransferStream(device, note)
        self._streamer = Streamer(blocks, device, self.transfers)
        self._text_streamer = Streamer(text_parts, device, self.transfers)
        self._offloader = Offloader(device, self.transfers)

    @contextmanager
    def entered(self) -> Iterator[None]:
        try:
            with (
                wrapped(self.blocks, self._block_forward),
                wrapped(self.text_parts, self._text_part_forward),
                lasting_cache() if self.compiler else nullcontext(),
            ):
                yield
        finally:
            with cleaning_up("Moving streamed weights back to RAM"):
                self._streamer.choose(())
                self._text_streamer.choose(())

    @property
    def overlaps_copies(self) -> bool:
        return self.transfers.is_on and self.plan.is_thrifty

    def overlap_copies(self, on: bool) -> None:
        """Turn asynchronous copies on or off. Weights that were prefetched are copied again."""
        self.transfers.turn(on)
        self._streamer.release()

    def follow(self, plan: MemoryPlan, moving: bool = True) -> None:
        """Switch to a plan: move streamed weights to RAM, then the rest to the device. FSDP does its own `moving`."""
        streamed = spread(plan.streamed, len(self.blocks))
        texts = range(len(self.text_parts) * plan.is_thrifty)
        self.plan = plan
        self._streamer.choose(streamed)
        self._text_streamer.choose(texts)
        in_ram = [*(self.blocks[index] for index in streamed), *(self.text_parts[index] for index in texts)]
        placed = {parameter for module in in_ram for parameter in streamable(module)}
        for tensor in (*self.model.parameters(), *self.model.buffers()):
            if moving and tensor not in placed and tensor.device != self.device:
                tensor.data = tensor.data.to(self.device)

    @contextmanager
    def exchanging_weights(self) -> Iterator[None]:
        """Meanwhile no block is streamed, so frozen weights may be replaced by others in RAM."""
        self._streamer.choose(())
        yield
        self.follow(self.plan)

    def _text_part_forward(self, index: int, forward: Work, *args: Any, **kwargs: Any) -> Any:
        try:
            self._text_streamer.before(index)
            return forward(*args, **kwargs)
        finally:
            self._text_streamer.release()

    def _block_forward(self, index: int, forward: Work, *args: Any, **kwargs: Any) -> Tensor:
        self._streamer.before(index)
        needs_grad = self._trains[index] or any(isinstance(arg, Tensor) and arg.requires_grad for arg in args)
        if not (needs_grad and torch.is_grad_enabled()):
            return forward(*args, **kwargs)
        result = self._training_forward(index, partial(forward, **kwargs) if kwargs else forward, args)
        self._streamer.after(index, result)
        return result

    def _training_forward(self, index: int, forward: Work, args: Sequence[Any]) -> Tensor:
        how = self.plan.keeping(index)
        if self.compiler and self.compiler.is_on:
            try:
                work = self.compiler.work_for(self.blocks[index], forward)
                return keeping(WHOLE if how == LEAN else how, work, args, self._offloader)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                result = keeping(how, forward, args, self._offloader)  # if this fails too, compiling is not to blame
                self.compiler.give_up(error)
                return result
        return keeping(how, forward, args, self._offloader)
