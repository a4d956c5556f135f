"""The node that makes a training node export its run."""

from __future__ import annotations

from typing import NamedTuple

from comfy_api.latest import io

from .. import sockets
from ..host.queueing import SettingsNode
from ..widgets import bool_input


class ExportOptions(NamedTuple):
    with_dataset: bool
    train_here_too: bool


class AnimaExportRun(SettingsNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="AnimaExportRun",
            display_name="Export Anima Run",
            category="Anima/training",
            search_aliases=["cloud", "rented gpu", "run file", "toml", "zip"],
            description="Makes a training node export its run and its progress as one zip, with a script that trains "
            "it on another machine. Drop the zip that comes back on the canvas.",
            inputs=[
                bool_input("with_dataset", True, "Copy the images, captions and masks into the zip."),
                bool_input("train_here_too", False, "Off only exports, and the nodes after the training do not run."),
            ],
            outputs=[
                sockets.settings("Export").Output(display_name="export", tooltip="For the input of the same name.")
            ],
        )

    @classmethod
    def execute(cls, with_dataset: bool, train_here_too: bool) -> io.NodeOutput:
        return io.NodeOutput(ExportOptions(with_dataset, train_here_too))
