"""Users' machines, simulated beneath the library: PyTorch's GPU functions are replaced, and none of ours.

Tensors hold real values on the CPU, but report the GPU as their device and count against its allocator. Each rule
names its source, by its path in the PyTorch repository unless it says otherwise. This shows that our code keeps those
rules. It shows nothing of real kernels or drivers.

Nothing here imports the library, so the same simulation can run under ComfyUI.
"""

from .machines import MACHINES, Machine
from .simulation import Simulation

__all__ = ["MACHINES", "Machine", "Simulation"]
