"""Every public name of the release imports from its old place, and the released ones take the calls that they took."""

import importlib

import pytest

from .expected import recorded
from .recording import named, parameters

REMOVED = {
    "anima_core.training.loop:make_stepper",
    "anima_core.training.loop:trainee_stepper",
    "anima_core.training.loop:training_steps",
    "anima_core.training.objective:item_losses",
    "anima_core.training.state:Named",
}
"""Internals of modules that were never released, as `module:name`."""


def is_there(module, name):
    try:
        getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError):
        return False
    return True


def parsed(listed):
    parts = (entry.partition(" ") for entry in listed)
    return {rest.partition("=")[0]: (kind, rest.partition("=")[2]) for kind, _, rest in parts}


def breaks(released, function):
    """The ways in which a call that worked could now fail, or mean something else."""
    old, new = parsed(released), parsed(parameters(function))
    old_order, new_order = ([n for n, (kind, _) in p.items() if kind in ("positional", "either")] for p in (old, new))
    if new_order[: len(old_order)] != old_order:
        yield f"{old_order} are now {new_order}"
    for name, (kind, default) in old.items():
        if name not in new or new[name][0] not in (kind, "either"):
            yield f"{name} is not accepted as it was"
        elif default and new[name][1] != default:
            yield f"the default of {name} was {default} and is now {new[name][1] or 'gone'}"
    for name, (kind, default) in new.items():
        if name not in old and not default and kind not in ("args", "kwargs"):
            yield f"{name} is new and has no default"


@pytest.mark.parametrize("module", recorded("names"))
def test_public_names_import_from_their_old_module(module):
    gone = {f"{module}:{name}" for name in recorded("names")[module] if not is_there(module, name)}
    assert gone <= REMOVED


@pytest.mark.parametrize("path", [path for path in recorded("signatures") if path not in REMOVED])
def test_released_calls_still_fit(path):
    thing, released = named(path), recorded("signatures")[path]
    problems = list(breaks(released["parameters"], thing)) if released["parameters"] else []
    for name, listed in released.get("members", {}).items():
        if not hasattr(thing, name):
            problems.append(f"{name} is gone")
        elif listed is not None:
            problems += [f"{name}: {problem}" for problem in breaks(listed, getattr(thing, name))]
    assert problems == []
