"""No prompt that we supply asks for a minor, and those for Anima carry its safety tag and a negative."""

import ast
import json
import re

import pytest
import torch

from anima_core import Buckets, EvaluationSettings, FileModels, Source, scan
from anima_core.data.sources.captions import CaptionSettings
from anima_core.demo import miniature
from anima_core.doctor import file_checks
from anima_core.evaluation.scoring import probes
from anima_core.families.anima.config import AnimaConfig
from anima_core.families.anima.dit import AnimaDiT
from anima_core.families.anima.family import ANIMA
from anima_core.families.prompt_style import PromptStyle
from anima_core.training.objectives.preserved_prompts import usual_prompts

from .helpers import ROOT, put

MINOR = re.compile(
    r"\b(child|children|kids?|baby|toddler|teen\w*|young|youth\w*|loli\w*|shota|chibi|school\w*|classroom|students?"
    r"|serafuku|petite|aged down|little (girl|boy)s?)\b",
    re.IGNORECASE,
)
TEMPLATES = [path for path in sorted(ROOT.glob("workflows/api/*.json")) if not re.search("wan|demo", path.stem)]


def is_safe(prompt):
    return "safe" in prompt.split(", ") and ANIMA.prompts.rating_of(prompt) == "safe"


def is_against_adult_content(negative):
    return {"nsfw", "explicit"} <= set(negative.split(", "))


def text_of(path):
    """Of Python, only the strings, without the pattern that keeps such captions from being drawn."""
    text = path.read_text("utf-8")
    if path.suffix != ".py":
        return text
    strings = (node.value for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Constant))
    return "\n".join(str(string) for string in strings if string != probes._MINOR.pattern)


def test_no_text_of_the_project_asks_for_a_minor():
    places = ("anima_core", "nodes", "workflows", "docs", "tools", "benchmarks")
    files = [*ROOT.glob("*.md"), *(path for place in places for path in (ROOT / place).rglob("*"))]
    files = [path for path in files if path.suffix in (".py", ".md", ".json", ".toml")]
    assert len(files) > 500
    assert {path: found[0] for path in files if (found := MINOR.search(text_of(path)))} == {}


@pytest.mark.parametrize("kind", ["character", "style", "concept"])
@pytest.mark.parametrize("given", [(), ("[trigger], reading", "a dog")])
def test_scoring_draws_safely(tmp_path, kind, given):
    source = Source(put(tmp_path / "a.png", caption="hat").parent, Buckets((64, 64)), captions=CaptionSettings("zuno"))
    settings = EvaluationSettings(given, 24, kind=kind)
    prompts = probes.suite_for(ANIMA, ANIMA.profile(), scan([source]), settings, print).prompts
    assert len(prompts) == 72 and all(
        is_safe(p.prompt) and is_against_adult_content(p.negative_prompt) for p in prompts
    )


def test_only_the_toy_model_goes_without_the_tags():
    with torch.device("meta"):
        assert ANIMA.profile(AnimaDiT(AnimaConfig(depth=1))).style == ANIMA.prompts
    assert FileModels(miniature.FILES).profile.style == PromptStyle()


def test_preservation_and_the_doctor_have_the_safety_tag():
    assert all(map(is_safe, filter(None, usual_prompts([], ANIMA.profile()))))
    assert is_safe(file_checks.PROMPT) and is_against_adult_content(file_checks.NEGATIVE)


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_a_template_draws_safely(path):
    nodes = json.loads(path.read_bytes())

    def text(value):
        """Follow a link back through the nodes that encode, join or fill in texts."""
        if isinstance(value, str):
            return value
        inputs = nodes[value[0]]["inputs"]
        return text(inputs.get("text") or inputs.get("string_b") or inputs["string"])

    for node in nodes.values():
        inputs = node["inputs"]
        prompts = text(inputs.get("prompts", inputs.get("positive", "")))
        assert all(map(is_safe, prompts.splitlines())), node
        if prompts and node["class_type"] != "AnimaSliderSettings":
            assert is_against_adult_content(text(inputs["negative"])), node


def test_the_examples_of_the_manual_and_the_help_have_the_safety_tag():
    pages = [*ROOT.glob("docs/*.md"), *ROOT.glob("nodes/web/docs/*.md")]
    lines = [line for page in pages for line in page.read_text("utf-8").splitlines()]
    examples = [line for line in lines if re.search(r"\[trigger\], |\d(girl|boy)s?, |no humans, |best quality", line)]
    assert len(examples) > 5 and [line for line in examples if not re.search(r"\bsafe, ", line)] == []
