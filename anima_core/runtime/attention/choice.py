"""Choosing the fastest attention kernel that works, and the next one when it stops working."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ...base.errors import first_line, require_choice
from ..devices import backend_of
from ..memory import is_out_of_memory
from .kernels import KERNELS, MATH, Kernel, kernel_function, sdpa
from .trial import FIRST_SHAPE, Fault, Shape, is_wrong, trial


@dataclass
class KernelChoice:
    """Selects the first candidate kernel that passes its test. The last is the fallback, and is never dropped."""

    asked: str
    device: torch.device
    dtype: torch.dtype
    training: bool
    note: Callable[[str], None]
    split: bool = False
    faults: dict[str, Fault] = field(default_factory=dict)
    _passed: set[tuple[str, Shape]] = field(default_factory=set)

    def __post_init__(self) -> None:
        require_choice("The attention", self.asked, KERNELS)
        backend = backend_of(self.device)
        # A CPU has one fused kernel, which PyTorch takes by itself.
        self.plain = MATH if backend.is_gpu or self.asked == MATH else "flash"
        named = ([self.asked] if self.asked != "auto" else []) + [*backend.attention_kernels(self.training), self.plain]
        self._candidates = named[: named.index(self.plain) + 1]

    @property
    def name(self) -> str:
        return next(name for name in self._candidates if name not in self.faults)

    @property
    def is_fast(self) -> bool:
        return self.name != self.plain

    @property
    def kernel(self) -> Kernel:
        if self.is_fast:
            return Kernel(self.name, _CheckedKernel(self), self.split)
        return Kernel(self.name, kernel_function(MATH) if self.plain == MATH else sdpa, self.split)

    def _fault(self, name: str, shape: Shape) -> Fault | None:
        if name == "sage" and self.training:
            return Fault("it has no backward pass, and is for sampling only")
        try:
            attention = kernel_function(name)
        except Exception as error:  # a package that was built for another PyTorch raises anything
            return Fault(f"its package is not installed, or does not load ({first_line(error)})")
        return trial(attention, shape, self.device, self.dtype, self.training)

    def verify(self, shapes: Iterable[Shape] = ()) -> None:
        """Drop kernels until one passes its test on all these shapes."""
        shapes = [FIRST_SHAPE, *shapes]
        dropped = []
        while self.is_fast and (shape := next((s for s in shapes if (self.name, s) not in self._passed), None)):
            name = self.name
            if fault := self._fault(name, shape):
                self.faults[name] = fault
                is_worth_a_note = name == self.asked or fault.is_wrong or (name, FIRST_SHAPE) in self._passed
                dropped += [name] if is_worth_a_note else []
            else:
                self._passed.add((name, shape))
        for name in dropped:
            self.announce(name)

    def for_sampling(self) -> KernelChoice:
        """Copy this choice for sampling. Failures in the copy do not affect training."""
        other = copy.copy(self)
        other.training = False
        other.faults = dict(self.faults)
        other._passed = set(self._passed)
        return other

    def turn(self, name: str, on: bool) -> None:
        if on:
            del self.faults[name]
        else:
            self.faults[name] = Fault("it is turned off")

    def give_up(self, name: str, reason: str) -> None:
        self.faults[name] = Fault(f"it failed in a step ({reason})", is_wrong=True)
        self.announce(name)

    def announce(self, dropped: str) -> None:
        self.note(f"Attention is {self.name} in place of {dropped}: {self.faults[dropped].reason}.")


class _CheckedKernel:
    """Wraps a fast kernel. When sampling, it checks the result for each new shape, and falls back if that is wrong.

    The fallback applies only to sampling, so that a preview never changes the kernel that a run trains with.
    """

    def __init__(self, choice: KernelChoice) -> None:
        self._for_training = self._for_sampling = kernel_function(choice.name)
        self._choice = choice.for_sampling()
        self._seen: set[Shape] = set()

    def __deepcopy__(self, memo: object) -> _CheckedKernel:
        return self

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if torch.is_grad_enabled() or torch.compiler.is_compiling():
            return self._for_training(q, k, v)
        choice = self._choice
        shape = Shape.of(q, k)
        while choice.is_fast:
            try:
                result = self._for_sampling(q, k, v)
                if shape in self._seen or not is_wrong(result, q, k, v):
                    self._seen.add(shape)
                    return result
                self._drop(Fault(f"it gives wrong results for {shape}", is_wrong=True))
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                self._drop(Fault(f"it failed for {shape} ({first_line(error)})"))
        return choice.kernel.mix(q, k, v)

    def _drop(self, fault: Fault) -> None:
        choice = self._choice
        name = self._choice.name
        choice.faults[name] = fault
        choice.verify()
        choice.announce(name)
        self._for_sampling = kernel_function(choice.name)
        self._seen = set()


def choose_kernel(
    name: str,
    device: torch.device,
    dtype: torch.dtype,
    training: bool,
    note: Callable[[str], None],
    split: bool = False,
) -> Kernel:
    """Return the named kernel, or else the best that works here with a note, since settings move between machines."""
    choice = KernelChoice(name, device, dtype, training, note, split)
    choice.verify()
    return choice.kernel
