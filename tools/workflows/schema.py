"""Records our nodes' inputs and outputs in schema.json, and finds changes that would break saved workflows."""

from __future__ import annotations

import json
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path

from anima_core.interop.comfyui.schemas import WIDGET_TYPES, Input, Json, inputs_of

RECORD = Path(__file__).with_name("schema.json")


def ours(schemas: Json) -> Json:
    """Select our nodes from the host's `/object_info`."""
    return {name: schemas[name] for name in sorted(schemas) if schemas[name]["category"].startswith("Anima")}


def _recorded(one: Input) -> Json:
    record: Json = {"name": one.name, "type": one.kind, "required": one.is_required}
    if one.kind in WIDGET_TYPES and not one.lists_files:
        record |= {"default": one.default} | {k: one.options[k] for k in ("min", "max") if k in one.options}
        record |= {"choices": one.options["options"]} if one.kind == "COMBO" else {}
    return record | ({"has_control": True} if one.options.get("control_after_generate") else {})


def record_of(schemas: Json) -> Json:
    return {
        name: {"inputs": list(map(_recorded, inputs_of(schema))), "outputs": schema["output"]}
        for name, schema in ours(schemas).items()
    }


def read_record() -> Json:
    return dict(json.loads(RECORD.read_text(encoding="utf-8")))


def record_text(record: Json) -> str:
    """Format the record with one line for each input, so that a change is easy to read."""

    def node(name: str, own: Json) -> str:
        inputs = ",".join(f"\n  {json.dumps(one)}" for one in own["inputs"])
        return f' "{name}": {{"outputs": {json.dumps(own["outputs"])}, "inputs": [{inputs}\n ]}}'

    return "{\n" + ",\n".join(node(*pair) for pair in record.items()) + "\n}\n"


def _input_breaks(old: Json, new: Json) -> Iterator[str]:
    faults = {
        f"has given its place to {new['name']}": old["name"] != new["name"],
        "no longer takes all that it did": not set(old["type"].split(",")) <= set(new["type"].split(",")),
        "has become required": new["required"] and not old["required"],
        "has a narrower range": new.get("min", 0) > old.get("min", 0) or new.get("max", 0) < old.get("max", 0),
        "has lost a choice": not set(old.get("choices", ())) <= set(new.get("choices", ())),
        "has gained or lost its control, which shifts later values": old.get("has_control") != new.get("has_control"),
    }
    yield from [fault for fault, applies in faults.items() if applies][:1]


def breaks(old: Json, new: Json) -> Iterator[str]:
    """List the reasons why a workflow saved under `old` might fail, or mean something else, under `new`."""
    for name, before in old.items():
        if not (after := new.get(name)):
            yield f"{name} is gone"
            continue
        outputs = zip_longest(before["outputs"], after["outputs"])
        if any(old and new not in (old, "*") for old, new in outputs):
            yield f"{name} has other outputs"
        for one, other in zip(before["inputs"], after["inputs"], strict=False):
            yield from (f"{name}.{one['name']} {fault}" for fault in _input_breaks(one, other))
        yield from (f"{name}.{one['name']} is gone" for one in before["inputs"][len(after["inputs"]) :])
        added = after["inputs"][len(before["inputs"]) :]
        yield from (f"{name}.{one['name']} is new, and must be optional" for one in added if one["required"])
