"""Starts the ComfyUI in the working folder on a simulated machine: `simulated_main.py MACHINE FLAGS...`."""

import importlib
import os
import runpy
import sys
import threading
from pathlib import Path


def main():
    sys.path[0] = str(Path(__file__).parents[1])
    import torch._dynamo  # noqa: F401  (it must see the real functions)
    from host.simulated_aimdo import simulate_aimdo
    from simulated import MACHINES, Simulation

    simulation, run = Simulation(MACHINES[sys.argv[1]]), threading.Thread.run

    def run_on_gpu(thread):
        if "prompt_worker" not in thread.name:
            return run(thread)
        importlib.import_module("comfy_kitchen").registry.disable("cuda")  # its kernels are compiled for real GPUs
        with simulation.computing():
            return run(thread)

    if "--enable-dynamic-vram" in sys.argv:
        simulate_aimdo()
    sys.path[0], sys.argv[:2], threading.Thread.run = os.getcwd(), ["main.py"], run_on_gpu
    with simulation.answering():
        runpy.run_path("main.py", run_name="__main__")


if __name__ == "__main__":
    main()
