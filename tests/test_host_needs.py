"""The list in `nodes/host/age.py` against what the nodes' source uses of ComfyUI."""

import ast
import re

from .helpers import ROOT

HOST_MODULES = ("comfy", "execution", "folder_paths", "latent_preview", "server")
SOURCES = [path for path in (ROOT / "nodes").rglob("*.py") if path.name != "age.py"]


def listed():
    """The dotted names that each feature needs. The module itself imports only inside a ComfyUI's pack."""
    features = {}
    for node in ast.parse((ROOT / "nodes/host/age.py").read_bytes()).body:
        if isinstance(node, ast.Assign) and ast.unparse(node.value).startswith("Feature("):
            needs = ast.literal_eval(node.value.args[1]).items()
            names = {f"{module}.{need.partition('(')[0]}" for module, text in needs for need in text.split()}
            features[node.targets[0].id] = names
    return features


def is_among(name, names):
    return any(f"{one}.".startswith(f"{name}.") for one in names)


def imported_at_load(path):
    for node in ast.parse(path.read_bytes()).body:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_loading_the_pack_imports_only_the_essentials():
    imported = {name for path in SOURCES for name in imported_at_load(path) if name.startswith(HOST_MODULES)}
    essentials = listed()["ESSENTIALS"]
    assert "server.PromptServer" in imported
    assert not [name for name in imported if not is_among(name, essentials)]


def test_every_internal_in_the_source_is_listed():
    code = "\n".join(ast.unparse(ast.parse(path.read_bytes())) for path in SOURCES)
    code = code.replace("_management().", "comfy.model_management.")
    used = set(re.findall(r"(?<![\w./])(?:comfy\.(?:ldm\.)?\w+|folder_paths|latent_preview)\.[A-Za-z]\w*", code))
    names = set().union(*listed().values())
    assert "comfy.sample.sample_custom" in used
    assert not [name for name in used if not is_among(name, names)]


def test_every_feature_is_required_somewhere():
    code = "\n".join(path.read_text(encoding="utf-8") for path in SOURCES)
    assert set(re.findall(r"age\.(\w+)\.require\(\)", code)) == listed().keys() - {"ESSENTIALS"}
