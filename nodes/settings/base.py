"""A node for one group of `TrainSettings`. Its class is the group's row: its socket and its import follow from it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from comfy_api.latest import io

from ...anima_core.base.settings import groups_of
from ...anima_core.training.settings import Every, TrainSettings
from .. import sockets
from ..host.queueing import SettingsNode
from ..widgets import declared_inputs, every_of, field_values, settings_schema, widget_values


@dataclass(frozen=True)
class Group:
    """What a settings node hands on."""

    fields: Mapping[str, Any]
    """Those of `TrainSettings`, and `about` for its output."""
    text_encoder: Any = None
    vae: Any = None


class GroupNode(SettingsNode):
    FIELD: str
    """The group's field in `TrainSettings`."""
    TITLE: str
    SOCKET = ""
    """The training node's input. By default it is the field's name."""
    TOOLTIP: str
    """That input's."""
    DESCRIPTION: str
    ALIASES: str
    REQUIRED = ""
    OPTIONAL = ""
    """The widgets' order, on which saved workflows depend. A setting that neither names comes last."""

    @classmethod
    def group(cls) -> type:
        return next(group.type for group in groups_of(TrainSettings) if group.name == cls.FIELD)

    @classmethod
    def socket_name(cls) -> str:
        return cls.SOCKET or cls.FIELD

    @classmethod
    def socket_input(cls, tooltip: str = "") -> Any:
        return sockets.settings(cls.TITLE).Input(cls.socket_name(), optional=True, tooltip=tooltip or cls.TOOLTIP)

    @classmethod
    def widget_inputs(cls) -> list[Any]:
        return declared_inputs(cls.group(), required=[cls.REQUIRED], optional=[cls.OPTIONAL])

    @classmethod
    def fields(cls, **widgets: Any) -> dict[str, Any]:
        """Convert the widgets' values to `Group.fields`."""
        interval = every_of(widgets["every"], widgets["unit"]) if issubclass(cls.group(), Every) else {}
        return {cls.FIELD: cls.group()(**interval, **field_values(cls.group(), widgets))}

    @classmethod
    def widgets_for(cls, settings: TrainSettings) -> dict[str, Any]:
        """The inverse of `fields`. A node has one interval, and of two it takes the epochs."""
        group = getattr(settings, cls.FIELD)
        values = widget_values(group)
        if isinstance(group, Every):
            values["every"] = group.every_epochs or group.every_steps or 0
            values["unit"] = "epochs" if group.every_epochs else "steps"
        return values

    @classmethod
    def is_needed(cls, settings: TrainSettings) -> bool:
        """Whether a workflow for these settings has this node."""
        differs = cls.widgets_for(settings) != cls.widgets_for(TrainSettings())
        return getattr(getattr(settings, cls.FIELD), "is_in_use", differs)

    @classmethod
    def define_schema(cls) -> io.Schema:
        encoders = {"text_encoder": sockets.text_encoder_input(or_wan=True), "vae": sockets.vae_input()}
        inputs = [*(encoders[name] for name in cls.HANDED_ON), *cls.widget_inputs()]
        return settings_schema(cls.TITLE, cls.DESCRIPTION, inputs, cls.socket_name(), aliases=cls.ALIASES)

    @classmethod
    def execute(cls, text_encoder: Any = None, vae: Any = None, **widgets: Any) -> io.NodeOutput:
        return io.NodeOutput(Group(cls.fields(**widgets), text_encoder, vae))


def default_node(field: str, group: type) -> type[GroupNode]:
    """Make the node of a group that has no class of its own, from its name and its docstring."""
    title = field.replace("_", " ").title()
    summary = " ".join((group.__doc__ or title).split())
    row = {"FIELD": field, "TITLE": title, "TOOLTIP": summary, "DESCRIPTION": summary, "ALIASES": title.lower()}
    return type(f"Anima{title.replace(' ', '')}Settings", (GroupNode,), row)
