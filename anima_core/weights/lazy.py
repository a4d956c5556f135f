"""Named tensors that are read one at a time, so that no model is ever in memory twice."""

from __future__ import annotations

import hashlib
import math
import re
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor, nn

from ..base.callbacks import QUIET, Observer, stop_if_asked
from ..base.errors import AnimaError, require, some_of
from ..base.messages import say
from .kinds import seems_to_be

PLAIN_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
Loaded = TypeVar("Loaded")
_HASHED_BEHIND = 16


class Entry(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


class Parts(NamedTuple):
    """A matrix as `values * scale + up @ down`. The parts take less memory than the result, or are loaded already."""

    values: Tensor
    scale: Tensor | None = None
    """`[rows, 1]` in fp32."""
    down: Tensor | None = None
    up: Tensor | None = None


Packed = Callable[[], Parts]


def raw_bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data


@dataclass(frozen=True)
class Weights:
    name: str
    """The source's name in messages."""
    entries: Mapping[str, Entry]
    read: Callable[[str], Tensor]
    metadata: Mapping[str, str] = field(default_factory=dict)
    packed: Mapping[str, Packed] = field(default_factory=dict)
    """The stored `Parts` of each matrix that `read` upcasts from 8 bits or adds a LoRA to."""

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor], name: str = "The model") -> Weights:
        return cls(name, {key: Entry(tuple(t.shape), t.dtype) for key, t in tensors.items()}, tensors.__getitem__)

    def tensors(self) -> dict[str, Tensor]:
        return {key: self.read(key) for key in self.entries}

    def renamed(self, rename: Callable[[str], str | None]) -> Weights:
        """Rename the keys, and drop those that `rename` maps to None."""
        old: dict[str, str] = {}
        for key in self.entries:
            if (new := rename(key)) is not None:
                require(new not in old, f"{self.name} holds {new} twice, as {old.get(new)} and as {key}.")
                old[new] = key
        entries = {new: self.entries[key] for new, key in old.items()}
        packed = {new: self.packed[key] for new, key in old.items() if key in self.packed}
        return replace(self, entries=entries, read=lambda key: self.read(old[key]), packed=packed)

    def joined(self, other: Weights) -> Weights:
        """Combine two sets of weights. `other` wins where both have a key."""
        return replace(
            self,
            entries={**self.entries, **other.entries},
            read=lambda key: (other if key in other.entries else self).read(key),
            packed={**self.packed_but(other.entries), **other.packed},
        )

    def least_bytes(self) -> int:
        """The size in memory if 8-bit weights are not upcast."""
        return sum(math.prod(e.shape) * (1 if k in self.packed else e.dtype.itemsize) for k, e in self.entries.items())

    def packed_but(self, changed: Collection[str]) -> dict[str, Packed]:
        return {key: form for key, form in self.packed.items() if key not in changed}

    def cast(self, dtype: torch.dtype | None) -> Weights:
        if dtype is None:
            return self
        self._require_plain()
        entries = {key: Entry(entry.shape, dtype) for key, entry in self.entries.items()}
        return replace(self, entries=entries, read=lambda key: self.read(key).to(dtype))

    def prefixes_of(self, anchor: str) -> list[str]:
        return [key.removesuffix(anchor) for key in self.entries if f".{key}".endswith(f".{anchor}")]

    def prefix_of(self, anchor: str) -> str | None:
        """Find the key prefix, such as `net.`, from a key that ends in `anchor`. None if there is no such key."""
        return min(self.prefixes_of(anchor), key=len, default=None)

    def shape(self, key: str, axes: int = 2) -> tuple[int, ...]:
        require(key in self.entries, f"{self.name} lacks {key}.")
        shape = self.entries[key].shape
        require(len(shape) == axes and all(shape), f"{self.name} has an impossible shape {list(shape)} for {key}.")
        return shape

    def depth(self, prefix: str) -> int:
        """Count the numbered layers under `prefix`, from the highest number."""
        pattern = re.compile(re.escape(prefix) + r"(\d{1,3})\.")
        return 1 + max((int(m[1]) for key in self.entries if (m := pattern.match(key))), default=-1)

    def refuse(self, wanted: str) -> NoReturn:
        raise AnimaError(f"{self.name} is not {wanted}: it seems to be {seems_to_be(self.entries)}.")

    def _require_plain(self) -> None:
        packed = [key for key, entry in self.entries.items() if entry.dtype not in PLAIN_DTYPES]
        require(not packed, f"{self.name} is quantised ({some_of(packed, 1)}). Use a bf16, fp16, fp32 or fp8 file.")

    def require_fit(self, module: nn.Module) -> None:
        """Raise unless these are exactly the module's parameters."""
        self._require_plain()
        wanted = {key: tuple(parameter.shape) for key, parameter in module.named_parameters()}
        have = {key: entry.shape for key, entry in self.entries.items()}
        faults = {
            "lacks": [key for key in wanted if key not in have],
            "has the unexpected": [key for key in have if key not in wanted],
            "has the wrong shape for": [
                f"{key} ({list(have[key])}, not {list(shape)})"
                for key, shape in wanted.items()
                if have.get(key, shape) != shape
            ],
        }
        found = [f"{fault} {some_of(keys)}" for fault, keys in faults.items() if keys]
        require(not found, f"{self.name} {'; and '.join(found)}.")

    def fill(self, module: nn.Module, device: torch.device | str = "cpu", observer: Observer = QUIET) -> None:
        """Make these the frozen parameters of a module that was built on the meta device."""
        for done, key in enumerate(self.entries, 1):
            stop_if_asked(observer)
            owner, _, name = key.rpartition(".")
            setattr(module.get_submodule(owner), name, nn.Parameter(self.read(key).to(device), requires_grad=False))
            observer.progress(say("Loading"), done, len(self.entries), self.name)
        module.eval()

    def _add_to(self, digest: Any, key: str, tensor: Tensor) -> None:
        digest.update(f"{key} {self.entries[key].shape} {self.entries[key].dtype}".encode())
        digest.update(raw_bytes(tensor))

    def digest(self, observer: Observer = QUIET) -> str:
        """A hash of every name, shape, dtype and value."""
        digest = hashlib.sha256()
        for key in sorted(self.entries):
            stop_if_asked(observer)
            self._add_to(digest, key, self.read(key))
        return digest.hexdigest()

    def with_digest(self, load: Callable[[Weights], Loaded]) -> tuple[Loaded, str]:
        """Call `load`, and make the `digest` meanwhile in a thread, if it reads each entry once, in order."""
        digest = hashlib.sha256()
        keys = list[str]()
        hashed = list[Future[None]]()
        with ThreadPoolExecutor(1, "anima") as pool:

            def read(key: str) -> Tensor:
                if len(hashed) >= _HASHED_BEHIND:  # waiting tensors take RAM, and would delay a cancel
                    hashed[-_HASHED_BEHIND].result()
                hashed.append(pool.submit(self._add_to, digest, key, tensor := self.read(key)))
                keys.append(key)
                return tensor

            loaded = load(replace(self, entries=dict(sorted(self.entries.items())), read=read))
        is_whole = keys == sorted(self.entries) and not any(one.exception() for one in hashed)
        return loaded, digest.hexdigest() if is_whole else self.digest()
