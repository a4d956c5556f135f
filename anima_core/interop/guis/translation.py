"""Turning a tool's keys into those of run files and dataset files, by the tool's tables."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from ...base.errors import AnimaError, Problems
from ...base.keys import Keys, note_idle, unsupported
from ...base.notes import Kind, Note
from ..literals import literal, named_values
from .tools import Tool, Values, all_tools, holding, listed

FEATURE_IS_OFF = "it tunes a feature that is not used"


def shared_tools() -> list[Tool]:
    return [tool for tool in all_tools() if tool.shared]


def usual_name(key: str, keys: Keys) -> str:
    return key if key in keys.known else next((t.renamed[key] for t in shared_tools() if key in t.renamed), key)


def refuse_other_training(values: Mapping[str, Any], tools: Sequence[Tool]) -> None:
    """Refuse a config for another model or kind of training, whose other problems would only distract."""
    names_encoder = any(values.get(key) for key in ("qwen3", "qwen3_path", "qwen", "t5"))
    for tool in tools:
        for kind, conditions in {**tool.other_training, **({} if names_encoder else tool.other_models)}.items():
            if key := holding(conditions, values):
                shown = key if key.startswith("[") else f"{key} = {values[key]!r}"
                raise AnimaError(
                    f"this config is for {kind} ({shown}), which Anima Nodes does not support. It trains LoRA, LoKr, "
                    "LoHa and DoRA adapters, sliders, ControlNet-LLLite and full fine-tunes, of Anima and Wan."
                )


def add_arguments(values: Values, into: str, added: Mapping[str, Any]) -> None:
    """Add `name=value` entries to a list of arguments. Those that it has already win."""
    given = values.get(into) or []
    with suppress(ValueError):  # a malformed list is reported when it is parsed
        taken = named_values(given, several_in_one=into == "optimizer_args")
        entries = (f"{name}={value}" for name, value in added.items() if name not in taken)
        values[into] = [*(given if isinstance(given, list) else [given]), *entries]


def _apply_meanings(values: Values, keys: Keys, tools: Iterable[Tool], problems: Problems) -> list[Mapping[str, Any]]:
    """Replace values by what they mean. Return the `network_args` among those, which anything else overrides."""
    arguments = []
    for key, choices in (entry for tool in tools for entry in tool.meanings.items()):
        if values.get(key, "") == "":
            continue
        if (meaning := choices.get(str(values[key]).lower())) is not None:
            del values[key]
            values |= {name: v for name, v in meaning.items() if name != "network_args" and values.get(name, "") == ""}
            arguments += [meaning["network_args"]] if "network_args" in meaning else []
        elif key not in keys.known:
            problems.add(f"{key} is {values.pop(key)!r}, but must be one of: {', '.join(choices)}.")
    return arguments


def _move_arguments(values: Values, before: Mapping[str, Any], tool: Tool, idle: dict[str, list[str]]) -> None:
    """Move a form's fields into lists of arguments. Forms also keep the fields of what is not selected."""
    for rule in tool.arguments:
        names = {theirs: ours or theirs for theirs, _, ours in (key.partition(":") for key in rule["keys"].split())}
        given = {key: values.pop(key) for key in names if key in values}
        given = {key: value for key, value in given.items() if value != ""}
        if "when" in rule and not (holding(rule["when"], values) or holding(rule["when"], before)):
            idle[FEATURE_IS_OFF] += given
        elif rule["into"] == "prompt":
            shared = {names[key]: value for key, value in given.items()}
            if isinstance(prompts := values.get("sample_prompts"), list):
                values["sample_prompts"] = [shared | one if isinstance(one, dict) else one for one in prompts]
        elif given := {names[key]: value for key, value in given.items() if value or rule["into"] != "network_args"}:
            add_arguments(values, rule["into"], given)


def not_implemented(feature: str, key: str) -> Note:
    return Note(f"This run trains without {feature} ({key}), which is not implemented.", Kind.NOT_IMPLEMENTED, [key])


def _accounted_for(key: str, value: Any, tool: Tool, idle: dict[str, list[str]], note: Callable[[str], None]) -> bool:
    """Note or refuse a key, if the tool lists it."""
    if reason := listed(key, tool.refused):
        if tool.is_on(key, value):
            raise unsupported(key, value, reason)
    elif feature := listed(key, tool.without):
        if tool.is_on(key, value):
            note(not_implemented(feature, key))
    elif reason := listed(key, tool.idle) or (listed(key, tool.options) and FEATURE_IS_OFF):
        idle[reason].append(key)
    else:
        return any(holding(conditions, {key: True}) for conditions in tool.other_training.values())
    return True


def _own_keys(
    values: Values, known: Collection[str], tools: Sequence[Tool], note: Callable[[str], None], problems: Problems
) -> Values:
    """Take out the keys that some tool accounts for. The rest are ours, or unknown."""
    kept = {}
    idle = defaultdict[str, list[str]](list)
    for key, value in values.items():
        with problems.collecting():
            if key in known or not any(_accounted_for(key, value, tool, idle, note) for tool in tools):
                kept[key] = value
    note_idle(idle, note)
    return kept


def translated(
    given: Mapping[str, Any],
    keys: Keys,
    note: Callable[[str], None],
    problems: Problems,
    recognised: Sequence[Tool] = (),
) -> Values:
    """Rewrite flat values with the names of `keys`. `recognised` are the tools that wrote the file."""
    tools = [*recognised, *(tool for tool in shared_tools() if tool not in recognised)]
    values = dict(given)
    idle = defaultdict[str, list[str]](list)
    for key, usual in (entry for tool in tools for entry in tool.renamed.items()):
        if key in values and key not in keys.known and usual in keys.known:
            if values.get(usual, "") == "":
                values[usual] = values[key]
            elif values[key] not in ("", values[usual]):
                idle[f"{usual} is set"].append(key)
            del values[key]
    before = dict(values)
    implied = _apply_meanings(values, keys, tools, problems)
    for tool in recognised:
        values = dict(tool.defaults) | values
        _move_arguments(values, before, tool, idle)
        for difference in tool.differences:
            note(difference)
    implied += _apply_meanings(values, keys, tools, problems)  # a default can have a meaning too
    if "network_args" in keys.known:
        _rename_network_args(values, tools)
    for arguments in implied:
        add_arguments(values, "network_args", arguments)
    note_idle(idle, note)
    return _own_keys(values, keys.known, tools, note, problems)


def _rename_network_args(values: Values, tools: Iterable[Tool]) -> None:
    renamed = {theirs: ours for tool in tools for theirs, ours in tool.renamed_network_args.items()}
    if isinstance(entries := values.get("network_args"), list) and all(isinstance(one, str) for one in entries):
        parts = (entry.partition("=") for entry in entries)
        values["network_args"] = [
            renamed.get(name.strip(), name) + equals + value
            for name, equals, value in parts
            if literal(value.strip()) not in ("undefined", "null")  # what a browser writes for an empty field
        ]


def own_network_args(arguments: Values, keys: Keys, note: Callable[[str], None], problems: Problems) -> Values:
    """Take out the entries of `network_args` that some tool accounts for."""
    return _own_keys(arguments, keys.known, shared_tools(), note, problems)
