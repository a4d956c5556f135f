"""The library's shape: which package may import which, and what its front door offers."""

import ast
import subprocess
import sys
from importlib.util import resolve_name

import pytest

import anima_core

from .helpers import ROOT

LAYERS = """base weights runtime sampling families methods data pipeline evaluation runs training interop jobs
demo doctor cli""".split()
PACKAGE = ROOT / "anima_core"


def imports(path):
    """Dotted names below anima_core, also of imports inside functions."""
    package = ".".join(("pack", *path.relative_to(ROOT).parts[:-1]))
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.ImportFrom) and node.level:
            module = resolve_name("." * node.level + (node.module or ""), package)
            names = (f"{module}.{alias.name}" for alias in node.names)
            yield from (name.removeprefix("pack.anima_core.") for name in names if name.startswith("pack.anima_core."))


def test_every_package_is_a_layer():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == set(LAYERS)
    assert {path.name for path in PACKAGE.glob("*.py")} == {"__init__.py", "__main__.py"}


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_the_layers_before_it(layer):
    allowed = {*LAYERS[: LAYERS.index(layer) + 1], "__version__"}
    found = [(path.name, name) for path in (PACKAGE / layer).rglob("*.py") for name in imports(path)]
    assert found and not [(file, name) for file, name in found if name.split(".")[0] not in allowed]


def test_the_public_names_are_there_and_load_torch_only_on_use():
    assert all(getattr(anima_core, name).__name__ == name for name in anima_core.__all__)
    program = "import sys, anima_core; from anima_core import AnimaError; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True).strip() == "False"
