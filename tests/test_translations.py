"""Each language has a translation of every text, under its present English wording."""

import ast
import json
import pickle
import re
from copy import deepcopy

import pytest

from anima_core import AnimaError
from anima_core.base.errors import some_of
from anima_core.base.hashing import key_of
from anima_core.base.messages import form_of, joined, say, with_forms
from anima_core.base.notes import Kind, Note

from .helpers import ROOT

LANGUAGES = ("zh", "ja", "ko")
FIELD = re.compile(r"\{(\w+)[^{}]*\}")


def python_texts():
    for path in sorted([*ROOT.glob("anima_core/**/*.py"), *ROOT.glob("nodes/**/*.py")]):
        source = path.read_text("utf-8")
        for node in ast.walk(ast.parse(source)) if "say(" in source else ():
            if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "say":
                assert isinstance(node.args[0], ast.Constant), f"{path}:{node.lineno}"
                yield node.args[0].value, f"{path.relative_to(ROOT)}:{node.lineno}"


def script_texts():
    for path in sorted(ROOT.glob("nodes/web/**/*.js")):
        for literal in re.findall(r'\bt\(\s*("(?:[^"\\]|\\.)*")', path.read_text("utf-8")):
            yield json.loads(literal), str(path.relative_to(ROOT))


def template_texts():
    workflow = json.loads((ROOT / "workflows/train_auto.json").read_bytes())
    (note,) = (node for node in workflow["nodes"] if node["type"] == "MarkdownNote")
    lines = [line for line in note["widgets_values"][0].splitlines() if line and not line.startswith("- [")]
    return [(text, "train_auto") for text in (note["title"], *lines, *(one["title"] for one in workflow["groups"]))]


@pytest.fixture(scope="module")
def english():
    return dict([*script_texts(), *template_texts(), *python_texts()])


def catalog(language):
    return json.loads((ROOT / "locales" / language / "main.json").read_bytes())["animaNodes"]


@pytest.mark.parametrize("language", LANGUAGES)
def test_a_changed_english_text_needs_a_new_translation(english, language):
    known = catalog(language)
    assert {text: place for text, place in english.items() if text not in known} == {}
    assert known.keys() - english.keys() == set()


@pytest.mark.parametrize("language", LANGUAGES)
def test_a_translation_has_the_fields_of_its_english_but_the_plural_s(language):
    for text, translation in catalog(language).items():
        assert set(FIELD.findall(translation)) == set(FIELD.findall(text)) - {"s"}, text


@pytest.mark.parametrize("language", LANGUAGES)
def test_no_title_or_description_has_the_hosts_message_syntax(language):
    for node in json.loads((ROOT / "locales" / language / "nodeDefs.json").read_bytes()).values():
        names = [one["name"] for one in (*node["inputs"].values(), *node["outputs"].values())]
        assert not re.search(r"[{}@|$]", " ".join([node["display_name"], node["description"], *names]))


@pytest.mark.parametrize("language", LANGUAGES)
def test_a_changed_first_screen_or_guide_needs_a_new_translation(language):
    first_screen = (ROOT / "README.md").read_text("utf-8").partition("To try it and test it")[0]
    digest = key_of(first_screen, (ROOT / "docs/first-lora.md").read_text("utf-8"))[:12]
    assert (ROOT / f"docs/languages/{language}.md").read_text("utf-8").endswith(f"<!-- English: {digest} -->\n")


def test_a_message_is_its_english_text_and_keeps_its_form():
    step = say("step {step:,}", step=1500)
    message = "> " + say("{name!r} is at {step}", name="{名前}", step=step) + "."
    step_form = {"template": "step {step:,}", "values": {"step": "1,500"}}
    form = {"template": "{name!r} is at {step}", "values": {"name": "'{名前}'", "step": step_form}}
    assert message == "> '{名前}' is at step 1,500."
    error = AnimaError(Note(message, Kind.OTHER))
    for kept in (message, str(error), error.notes[0], deepcopy(message), pickle.loads(pickle.dumps(message))):
        assert form_of(kept) == [["> ", "", form], "", "."]
    assert form_of(some_of([step, "b"])) == form_of(joined(", ", [step, "b"])) == [step_form, ", ", "b"]


def test_only_messages_are_marked_for_translation():
    form = {"anima_message": {"template": "Blank", "values": {}}}
    answer = {"caption": "Blank", "title": say("Blank"), "left_out": {say("Blank"): ("a.png",)}}
    marked = {"caption": "Blank", "title": form, "left_out": {"anima_entries": [[form, ["a.png"]]]}}
    assert with_forms(answer) == marked
