"""The shipped workflows and help pages against the record of our nodes. None of this needs a ComfyUI."""

import copy
import itertools
import json
import re

import pytest
from PIL import Image

from anima_core.data.sources.captions import TRIGGER_PLACEHOLDER
from anima_core.interop.comfyui.graph import Link
from anima_core.jobs.download import PUBLISHED
from tools.workflows import help
from tools.workflows.__main__ import FOLDER
from tools.workflows.parts import AUTO_RECIPE
from tools.workflows.schema import WIDGET_TYPES, breaks, read_record
from tools.workflows.templates import TEMPLATES

RECORD = read_record()
each_template = pytest.mark.parametrize("template", TEMPLATES)
_PYTHON_TYPES = {"INT": (int,), "FLOAT": (int, float), "STRING": (str,), "COMBO": (str,), "BOOLEAN": (bool,)}


def read(name):
    return json.loads((FOLDER / f"{name}.json").read_text(encoding="utf-8"))


def values_of(node):
    """By position, as the canvas reads them."""
    names = []
    for one in RECORD[node["type"]]["inputs"]:
        names += [one["name"]] * (one["type"] in WIDGET_TYPES) + ["after generating"] * one.get("has_control", False)
    values = dict(zip(names, node["widgets_values"], strict=True))
    assert values.pop("after generating", "fixed") == "fixed"
    return values


def test_each_file_is_a_template_with_its_thumbnail_and_its_api_copy():
    for pattern in ("*.json", "*.jpg", "api/*.json"):
        assert {path.stem for path in FOLDER.glob(pattern)} == set(TEMPLATES)
    assert len({Image.open(path).tobytes() for path in FOLDER.glob("*.jpg")}) == len(TEMPLATES)


@each_template
def test_it_fits_the_record(template):
    prompt = read(f"api/{template}")
    for node in prompt.values():
        if node["class_type"] not in RECORD:
            assert "Anima" not in node["class_type"]
            continue
        inputs = {one["name"]: one for one in RECORD[node["class_type"]]["inputs"]}
        assert {name for name in inputs if inputs[name]["required"]} <= node["inputs"].keys() <= inputs.keys()
        for name, value in node["inputs"].items():
            one = inputs[name]
            if not isinstance(value, list):
                assert type(value) in _PYTHON_TYPES[one["type"]] and value in one.get("choices", [value])
                assert one.get("min", value) <= value <= one.get("max", value)
            elif source := RECORD.get(prompt[value[0]]["class_type"]):
                assert set(source["outputs"][value[1]].split(",")) <= {"*", *one["type"].split(",")}


@each_template
def test_the_api_copy_says_what_the_canvas_does(template):
    workflow, prompt = read(template), read(f"api/{template}")
    nodes = {str(node["id"]): node for node in workflow["nodes"] if node["type"] != "MarkdownNote"}
    links = {link[0]: [str(link[1]), link[2]] for link in workflow["links"]}
    assert {key: node["type"] for key, node in nodes.items()} == {key: n["class_type"] for key, n in prompt.items()}
    for key, node in nodes.items():
        linked = {socket["name"]: links[socket["link"]] for socket in node["inputs"] if socket["link"]}
        if node["type"] in RECORD:
            assert values_of(node) | linked == prompt[key]["inputs"]
        else:
            assert linked == {name: v for name, v in prompt[key]["inputs"].items() if isinstance(v, list)}
            assert all(v in node["widgets_values"] for name, v in prompt[key]["inputs"].items() if name not in linked)


@each_template
def test_nothing_overlaps_and_every_node_is_in_a_group(template):
    workflow = read(template)
    nodes = [(x, y - 30, w, h + 30) for (x, y), (w, h) in ((n["pos"], n["size"]) for n in workflow["nodes"])]
    groups = [group["bounding"] for group in workflow["groups"]]
    for a, b in (*itertools.combinations(nodes, 2), *itertools.combinations(groups, 2)):
        assert any(a[i] + a[i + 2] < b[i] or b[i] + b[i + 2] < a[i] for i in (0, 1))
    for n in nodes:
        assert any(all(g[i] < n[i] and n[i] + n[i + 2] < g[i] + g[i + 2] for i in (0, 1)) for g in groups)
    assert workflow["nodes"][0]["type"] == "MarkdownNote"


@each_template
def test_every_model_has_a_download_link_on_its_node(template):
    offered = set()
    for node in read(template)["nodes"]:
        models = node["properties"].get("models", [])
        assert [m["name"] for m in models] == [v for v in node["widgets_values"] if str(v).endswith(".safetensors")]
        assert all(m["url"].startswith("https://huggingface.co/") and m["url"].endswith(m["name"]) for m in models)
        offered |= {f"{model['directory']}/{model['name']}" for model in models}
    if "_wan_" in template:
        kinds = ["text_encoders", "vae", *["clip_vision"] * ("image" in template)]
        kinds += ["diffusion_models"] * (1 + ("experts" in template))
        assert sorted(path.partition("/")[0] for path in offered) == sorted(kinds)
        return
    assert offered == (set() if template in ("demo", "doctor") else {file.path for file in PUBLISHED})


@each_template
def test_the_name_feeds_only_names_and_the_trigger_word_no_name(template):
    for node in TEMPLATES[template]().nodes:
        for name, link in node.inputs.items():
            if isinstance(link, Link) and link.node.kind == "PrimitiveString":
                assert (link.node.title == "Name") == (name in ("name", "run")), (node.kind, name)


def test_only_the_automatic_templates_leave_the_authors_recipe():
    def is_automatic(node):
        return node.kind == "AnimaPreservationSettings" or node.inputs.get("auto_learning_rate")

    automatic = {name: make().nodes for name, make in TEMPLATES.items() if any(map(is_automatic, make().nodes))}
    assert automatic.keys() == {"train_two_characters"}
    for kind, widgets in AUTO_RECIPE.items():
        assert widgets.keys() <= {one["name"] for one in RECORD[kind]["inputs"]}, kind
        (node,) = (node for node in automatic["train_two_characters"] if node.kind == kind)
        assert widgets.items() <= node.inputs.items()


def test_the_automatic_recipe_has_the_authors_timesteps_and_a_warm_up():
    nodes = {node["class_type"]: node["inputs"] for node in read("api/train_two_characters").values()}
    assert "noise" not in nodes["AnimaTrainLoRA"] and nodes["AnimaOptimizerSettings"]["warmup_steps"] > 0


def test_train_auto_is_a_note_the_loader_and_one_node():
    _, *nodes = read("train_auto")["nodes"]
    assert [node["type"] for node in nodes] == ["AnimaLoader", "AnimaAutoLoRA"]
    assert sum(len(node["widgets_values"]) for node in nodes) <= 20


@each_template
def test_no_template_ships_a_trigger_word_that_could_be_trained(template):
    prompt = read(f"api/{template}")
    for node in prompt.values():
        if link := node["inputs"].get("trigger_word"):
            assert prompt[link[0]]["inputs"]["value"] == TRIGGER_PLACEHOLDER


def test_each_node_has_a_help_page_that_names_its_inputs():
    assert {path.stem for path in help.FOLDER.iterdir()} == set(RECORD)
    for name, node in RECORD.items():
        written, _, tables = (help.FOLDER / f"{name}.md").read_text(encoding="utf-8").partition(help.MARK)
        listed = re.findall(r"^`(\w+)`: ", tables.partition("## Outputs")[0], re.MULTILINE)
        assert "\n\n" in written.strip() and listed == [one["name"] for one in node["inputs"]], name


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (lambda node, named: node["inputs"].pop(), "is gone"),
        (lambda node, named: node["inputs"].insert(3, {**named["epochs"], "name": "new"}), "steps has given its place"),
        (lambda node, named: node["inputs"].append({**named["steps"], "name": "new"}), "must be optional"),
        (lambda node, named: node["outputs"].reverse(), "other outputs"),
        (lambda node, named: named["weights"]["choices"].pop(), "lost a choice"),
        (lambda node, named: named["steps"].update(max=10), "narrower range"),
        (lambda node, named: named["steps"].update(type="FLOAT"), "no longer takes"),
        (lambda node, named: named["optimizer"].update(required=True), "become required"),
        (lambda node, named: named["seed"].pop("has_control"), "shifts later values"),
    ],
)
def test_a_change_that_would_break_saved_workflows_is_seen(change, fault):
    changed = copy.deepcopy(RECORD)
    node = changed["AnimaFineTune"]
    change(node, {one["name"]: one for one in node["inputs"]})
    assert fault in next(breaks(RECORD, changed))


def test_additions_break_nothing_and_a_lost_node_does():
    changed = copy.deepcopy(RECORD) | {"New": {"inputs": [], "outputs": []}}
    node = changed["AnimaFineTune"]
    node["inputs"].append({"name": "new", "type": "INT", "required": False})
    node["outputs"].append("STRING")
    assert not list(breaks(RECORD, changed)) and "New is gone" in breaks(changed, RECORD)
