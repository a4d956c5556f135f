"""The parts of comfy-aimdo that call the GPU's driver, on a simulated machine. Its file mapping stays the real one."""

import ctypes
import os

import torch


class Region:
    """A model's addresses. Only their first half gets VRAM, so the host keeps some layers and streams the others."""

    def __init__(self, size, device):
        self.pages = {}
        self.end = 0
        self.loads = 0

    def alloc(self, size):
        self.end += size
        return self, self.end - size, size

    def tensor(self, address, size):
        if (address, size) not in self.pages:
            self.pages[address, size] = torch.empty(size, dtype=torch.uint8, device="cuda")
        return self.pages[address, size]

    def loaded_size(self):
        return sum(size for _, size in self.pages)

    def fault(self, address, size):
        if address + size > self.end // 2:
            return None
        self.tensor(address, size)
        return (ctypes.c_uint32 * 1)(self.loads)

    def free_memory(self, size):
        freed = self.loaded_size()
        self.pages.clear()
        self.loads += 1
        return freed

    def prioritize(self):
        return None

    def unpin(self, address, size):
        return None


def _read_file(handle, offset, size, stream, address, device, mark_cold=True):
    assert os.preadv(handle, [(ctypes.c_uint8 * size).from_address(address)], offset) == size


def simulate_aimdo():
    from comfy_aimdo import control

    assert control.init("cuda")  # its other modules take the library when they are imported
    from comfy_aimdo import host_buffer, model_vbar
    from comfy_aimdo import torch as bridge

    control.init_devices = lambda devices: True
    model_vbar.ModelVBAR = Region
    host_buffer.read_file_to_device = _read_file
    bridge.aimdo_to_tensor = lambda place, device: place[0].tensor(*place[1:])
