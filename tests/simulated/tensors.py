"""Tensors that lie on the CPU, and behave as if they lay on the GPU."""

import math
import re
import threading
from contextlib import contextmanager

import torch
import torch.utils._device
from torch.utils._python_dispatch import TorchDispatchMode

from .attention import HALF

aten, _Base, CPU = torch.ops.aten, torch._C.TensorBase, torch.device("cpu")
_FACTORIES = """empty empty_strided zeros ones full arange linspace eye rand randn randint randperm tensor as_tensor
empty_like zeros_like ones_like full_like rand_like randn_like""".split()
_METHODS = ("new_empty", "new_zeros", "new_ones", "new_full", "new_tensor")
_MATMULS = {aten.mm, aten.addmm, aten.addmm_, aten.bmm, aten.baddbmm, aten.linear, aten.matmul}
_CONVOLUTIONS = {aten.convolution, aten.conv2d, aten.conv3d}
_ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu
_UPCAST = {*_MATMULS, *_CONVOLUTIONS, _ATTENTION, aten._scaled_dot_product_flash_attention_for_cpu_backward}
"""A GPU sums them in fp32, and so does this, which is also far quicker on a CPU."""
_MIXING = {aten.copy_, aten.index, aten.index_put, aten.index_put_, aten._has_compatible_shallow_copy_type}


def _storage(tensor):
    try:
        return tensor.untyped_storage()
    except (RuntimeError, NotImplementedError):
        return None


def is_on_gpu(tensor):
    return hasattr(_storage(tensor), "vram")


def _is_pinned(tensor, *device):
    return hasattr(_storage(tensor), "is_pinned_ram")


def _tensors_in(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors_in(value)


def _upcast(operation, kind, args, kwargs):
    dtype = args[0].dtype
    wide = [value.float() if getattr(value, "dtype", None) == dtype else value for value in (*args, *kwargs.values())]
    named = dict(zip(kwargs, wide[len(args) :], strict=True))
    named.pop("out", None)
    result = (kind.default if "out" in kwargs else operation)(*wide[: len(args)], **named)
    if kind is _ATTENTION:
        return result[0].to(dtype), result[1]
    if isinstance(result, tuple):
        return tuple(part.to(dtype) for part in result)
    target = args[0] if kind is aten.addmm_ else kwargs.get("out")
    return result.to(dtype) if target is None else target.copy_(result)


class Placement(threading.local):
    is_by_hand = False
    """A factory or a transfer is running, and will place its result itself."""

    @contextmanager
    def by_hand(self):
        earlier, self.is_by_hand = self.is_by_hand, True
        try:
            yield
        finally:
            self.is_by_hand = earlier


class Operations(TorchDispatchMode):
    """A result lies where the operands do. What PyTorch's C++ makes from nothing follows its first use."""

    def __init__(self, simulation):
        super().__init__()
        self.simulation, self.last_matmul = simulation, None

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, simulation, kind = kwargs or {}, self.simulation, operation.overloadpacket
        if simulation.placement.is_by_hand:
            return operation(*args, **kwargs)
        operands = [(x, _storage(x)) for x in _tensors_in((*args, *kwargs.values()))]
        if not any(hasattr(storage, "vram") for _, storage in operands):
            result = operation(*args, **kwargs)
            if all(hasattr(storage, "is_unplaced") for _, storage in operands):
                for storage in filter(lambda s: s is not None, map(_storage, _tensors_in([result]))):
                    storage.is_unplaced = True
            return result
        simulation.require_alive()
        for x, storage in operands:
            if hasattr(storage, "is_unplaced"):
                simulation.place(x)
            elif not hasattr(storage, "vram") and x.ndim and kind not in _MIXING and not x.is_meta:
                raise RuntimeError(f"Expected all tensors to be on the same device, in {operation}")
        if kind in (aten._local_scalar_dense, aten.nonzero):
            simulation.wait_for_gpu()
        if kind is aten.copy_:
            return self._copy(*args, **kwargs)
        simulation.streams.main_operations += 1
        result = self._run(operation, kind, args, kwargs)
        for x in _tensors_in([result]):
            simulation.place(x)
        return result

    def _copy(self, target, source, non_blocking=False):
        streams = self.simulation.streams
        if streams.current is not streams.main:
            return streams.copy(target, source, non_blocking and (_is_pinned(target) or _is_pinned(source)))
        streams.main_operations += 1
        return target.copy_(source)

    def _run(self, operation, kind, args, kwargs):
        simulation, machine = self.simulation, self.simulation.machine
        if fault := simulation.operation_faults.get(kind.__name__):
            return fault(lambda: operation(*args, **kwargs))
        if kind is aten.linalg_qr and machine.kind == "mps":  # aten/src/ATen/native/native_functions.yaml in 2.5
            raise NotImplementedError("The operator 'aten::linalg_qr.out' is not implemented for the MPS device.")
        if kind is aten.mm:
            simulation.clock += 2 * args[0].numel() * args[1].shape[1] / (machine.tflops * 1e12)
            if "out" in kwargs:  # a timing loop repeats one matmul
                earlier, self.last_matmul = self.last_matmul, (args[0].data_ptr(), kwargs["out"].data_ptr())
                if earlier == self.last_matmul:
                    return kwargs["out"]
        is_half = kind in _UPCAST and args[0].dtype in HALF
        result = _upcast(operation, kind, args, kwargs) if is_half else operation(*args, **kwargs)
        if kind in _CONVOLUTIONS and self._unfolds(args[0]):
            columns = result[:, 0].numel() * args[1][0].numel() * result.element_size()
            simulation.vram.take(columns)
            simulation.vram.give(columns)
        # ComfyUI's comfy/model_management.py, in should_use_fp16, reports fp16 as broken on these.
        if kind in _MATMULS and args[0].dtype == torch.float16 and re.search(r"GTX 16", machine.gpu):
            result.fill_(math.nan)
        return result

    def _unfolds(self, x):
        """`use_cudnn` in aten/src/ATen/native/Convolution.cpp. The rest is slow_conv2d and slow_conv_dilated3d."""
        machine = self.simulation.machine
        is_avoided = 90800 <= machine.cudnn < 91500
        is_half_3d = x.ndim == 5 and x.dtype in HALF
        return machine.kind == "cuda" and (not torch.backends.cudnn.enabled or (is_avoided and is_half_3d))


def tensor_patches(simulation):
    """Each `(owner, name, replacement)` that keeps the GPU's name from PyTorch's C++."""
    gpu, real_grouped = simulation.device, torch._C._group_tensors_by_device_and_dtype

    def names_gpu(device):
        if device is None or (device := torch.device(gpu.type if isinstance(device, int) else device)).type != gpu.type:
            return False
        if device.index:
            raise RuntimeError("CUDA error: invalid device ordinal")
        return True

    def factory(make, follows_first):
        def made(*args, **options):
            device, is_pinned = options.get("device"), options.pop("pin_memory", False)
            on_gpu = names_gpu(device) or (device is None and follows_first and is_on_gpu(args[0]))
            with simulation.placement.by_hand():
                result = make(*args, **(options | {"device": CPU} if on_gpu else options))
            if is_pinned:
                simulation.pinned.adopt(result.untyped_storage())
            return simulation.place(result) if on_gpu else result

        return made

    def to(x, *args, copy=False, **options):
        if args and isinstance(args[0], torch.Tensor):
            args = (args[0].device, args[0].dtype, *args[1:])
        device, dtype, non_blocking, order = torch._C._nn._parse_to(*args, **options)
        on_gpu = is_on_gpu(x) if device is None else names_gpu(device)
        options = {"dtype": dtype or x.dtype, "memory_format": order or torch.preserve_format}
        if on_gpu == is_on_gpu(x):
            return _Base.to(x, device=None if on_gpu else device, copy=copy, **options)
        simulation.require_alive()
        if not non_blocking:
            simulation.wait_for_gpu()
        with simulation.placement.by_hand():
            result = _Base.to(x, device=CPU if on_gpu else device, copy=True, **options)
        return simulation.place(result) if on_gpu else result

    def resize(storage, size):
        if hasattr(storage, "vram"):
            simulation.vram.resize(storage, size)
        return torch._C.StorageBase.resize_(storage, size)

    def numpy(x, **options):
        if is_on_gpu(x) and not options.get("force"):
            raise TypeError(f"can't convert {gpu} device type tensor to numpy.")
        return _Base.numpy(x, **options)

    def grouped(lists, *options):
        groups = real_grouped(lists, *options).items()
        return {(next(x for x in group[0][0] if x is not None).device, dtype): group for (_, dtype), group in groups}

    class Generator(torch.Generator):
        def __new__(cls, device="cpu"):
            return super().__new__(cls, "cpu")

    torch.utils._device._device_constructors()  # it must remember the real factories
    yield from ((torch, name, factory(getattr(torch, name), name.endswith("_like"))) for name in _FACTORIES)
    yield from ((torch.Tensor, name, factory(getattr(_Base, name), True)) for name in _METHODS)
    yield torch.Tensor, "device", property(lambda x: gpu if is_on_gpu(x) else _Base.device.__get__(x))
    yield torch.Tensor, "is_cpu", property(lambda x: x.device == CPU)
    yield torch.Tensor, f"is_{gpu.type}", property(is_on_gpu)
    yield torch.Tensor, "to", to
    yield torch.Tensor, "type_as", to
    yield torch._C, "_group_tensors_by_device_and_dtype", grouped
    yield torch.Tensor, "cpu", lambda x: to(x, CPU)
    yield torch.Tensor, "numpy", numpy
    yield torch.Tensor, "is_pinned", _is_pinned
    yield torch.UntypedStorage, "resize_", resize
    yield torch, "Generator", Generator
