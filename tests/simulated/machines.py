"""The table of machines."""

from dataclasses import dataclass, replace

GIB = 2**30
NATIVE, ASYNC = "native", "cudaMallocAsync"


@dataclass(frozen=True)
class Machine:
    gpu: str
    vram_gib: float
    capability: tuple[int, int] = (0, 0)
    system: str = "Linux"
    allocator: str = ASYNC
    """ComfyUI turns cudaMallocAsync on for NVIDIA's GPUs (its cuda_malloc.py). Elsewhere the default is native."""
    ram_gib: float = 32
    kind: str = "cuda"
    gfx: str = ""
    """AMD's architecture."""
    cudnn: int = 92000
    tflops: float = 20

    @property
    def total(self):
        return int(self.vram_gib * GIB)

    @property
    def is_nvidia(self):
        return self.kind == "cuda" and not self.gfx

    @property
    def is_windows(self):
        return self.system == "Windows"

    @property
    def taken(self):
        """By the desktop and the driver's context."""
        return 0 if self.kind == "mps" else 1.2e9 if self.is_windows else 0.6e9

    @property
    def unreported(self):
        """The part of that which Windows reports as free. The amount is an assumption."""
        return 0.5e9 if self.is_windows else 0


_RTX_4090 = Machine("NVIDIA GeForce RTX 4090", 24, (8, 9), ram_gib=64, tflops=160)
_RTX_3060 = Machine("NVIDIA GeForce RTX 3060", 12, (8, 6), "Windows", tflops=25)
MACHINES = {
    "RTX 4090": _RTX_4090,
    "RTX 4090, native": replace(_RTX_4090, allocator=NATIVE),
    "RTX 3060": _RTX_3060,
    "RTX 3060, cuDNN 9.12": replace(_RTX_3060, cudnn=91200),
    "RTX 3050": Machine("NVIDIA GeForce RTX 3050", 6, (8, 6), "Windows", ram_gib=16, tflops=13),
    "RTX 2060": Machine("NVIDIA GeForce RTX 2060", 6, (7, 5), "Windows", ram_gib=16, tflops=25),
    "GTX 1660": Machine("NVIDIA GeForce GTX 1660 SUPER", 6, (7, 5), "Windows", ram_gib=16, tflops=5),
    "GTX 1080": Machine("NVIDIA GeForce GTX 1080", 8, (6, 1), ram_gib=16, tflops=8),
    "RX 6800": Machine("AMD Radeon RX 6800", 16, (10, 3), allocator=NATIVE, gfx="gfx1030", tflops=30),
    "RX 7900": Machine("AMD Radeon RX 7900 XTX", 24, (11, 0), allocator=NATIVE, gfx="gfx1100", tflops=90),
    "Arc A770": Machine("Intel(R) Arc(TM) A770 Graphics", 16, system="Windows", allocator=NATIVE, kind="xpu"),
    "Mac": Machine("Apple M2", 16 * 2 / 3, system="Darwin", allocator=NATIVE, ram_gib=16, kind="mps", tflops=3),
}
