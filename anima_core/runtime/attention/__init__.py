"""Attention: the layer that networks call, its kernels, and choosing one that works on this device."""

from .choice import choose_kernel
from .kernels import KERNELS, Kernel
from .layer import Attend, use_kernel

__all__ = ["KERNELS", "Attend", "Kernel", "choose_kernel", "use_kernel"]
