"""Checking this machine."""

from __future__ import annotations

from functools import partial
from typing import Any

from comfy_api.latest import io, ui
from torch import Tensor

from ...anima_core import ModelFiles
from ...anima_core.doctor.file_checks import file_checks, stand_ins
from ...anima_core.doctor.run import diagnose
from ...anima_core.doctor.target import Checks, Target
from ..host import doctor
from ..host.device import empty_gpu, host_device
from ..host.progress import NodeObserver, nothing_further
from ..widgets import NONE
from .loader import file_names, file_path

_FILES = {
    "model": ("diffusion_models", "Checks its hash, and compares our forward pass with ComfyUI's."),
    "text_encoder": ("text_encoders", "Checks its hash. With all three files, it draws an image."),
    "vae": ("vae", "Checks its hash. With all three files, it draws an image."),
}


class AnimaDoctor(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="AnimaDoctor",
            display_name="Anima Doctor",
            category="Anima",
            search_aliases=["check gpu", "diagnose", "self test", "bug report", "benchmark", "system info"],
            description="Checks in about two minutes that this machine trains correctly. It needs no model files.",
            inputs=[
                io.Combo.Input(name, [NONE, *file_names(kind)], default=NONE, optional=True, tooltip=tooltip)
                for name, (kind, tooltip) in _FILES.items()
            ],
            outputs=[
                io.String.Output(display_name="report", tooltip="For a bug report. It holds no user name or path."),
                io.Image.Output(display_name="image", tooltip="Only with all three files. It should show a red star."),
            ],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, **_: Any) -> float:
        """The machine may have changed, so each Run checks it again."""
        return float("nan")

    @classmethod
    def execute(cls, **names: str) -> io.NodeOutput:
        chosen = {name: file_path(_FILES[name][0], file) for name, file in names.items() if file != NONE}
        files = ModelFiles(chosen.get("model"), text_encoder=chosen.get("text_encoder"), vae=chosen.get("vae"))
        images = nothing_further(1)

        def keep(pixels: Tensor) -> str:
            images[0] = (pixels.permute(1, 2, 3, 0) + 1) / 2
            return "It should show a red star"

        def with_files(target: Target) -> Checks:
            checks = file_checks(files, partial(doctor.draw, files, target.observer), keep, target)
            return checks | (
                {"forward pass": partial(doctor.compare_forward, files.model, target)} if files.model else {}
            )

        empty_gpu()
        report = diagnose(str(host_device()), NodeObserver(), with_files, stand_ins(files))
        report.system |= doctor.host_facts()
        report.checks.append(doctor.check_internals())
        text = report.as_text()
        return io.NodeOutput(text, images[0], ui=ui.PreviewText(text))
