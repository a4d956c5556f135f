"""The judge is right about exact drawings, and its tasks are apart."""

import json

import numpy as np
import pytest
import torch

from anima_core.demo.drawings import BACKGROUNDS
from anima_core.training.objectives.preserved_prompts import BUILT_IN
from benchmarks.quality_rig.judge import judged, scenes_of
from benchmarks.quality_rig.tables import AUTO_RECIPE
from benchmarks.quality_rig.tasks import DESIGN, HELD_OUT, IN_VOCABULARY, UNRELATED
from benchmarks.quality_rig.things import Pose, Thing, picture

from .helpers import ROOT

HOUSE, _, ROBOTS, _ = DESIGN
NEW_POSE = Pose(26, 38, 25)


def scores(task, change=lambda scene: scene, pose=NEW_POSE):
    drawn = (picture(scene.thing, pose, BACKGROUNDS[scene.background]) for scene in map(change, scenes_of(task)))
    return judged(task, [torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255 for image in drawn])


def test_a_perfect_lora_scores_one():
    assert scores(ROBOTS).overall == pytest.approx(1, abs=0.02)


def test_each_fault_lowers_its_own_score():
    swapped = {"zuno": Thing("blue robot"), "brix": Thing("teal robot"), "": Thing("teal robot")}
    assert scores(ROBOTS, lambda scene: scene._replace(thing=swapped[scene.trigger])) == (0, 1, 0, 0)
    example, pose = HOUSE.examples()[0]
    copied = scores(HOUSE, lambda scene: example if scene.trigger else scene, pose)
    assert copied[1:] == pytest.approx((1 / 3, 1, 1))


def test_what_is_judged_is_never_tuned_on():
    assert not {scene.prompt for scene in UNRELATED} & {*IN_VOCABULARY, *BUILT_IN}
    assert not {c for task in DESIGN for c in task.concepts.values()} & {
        c for t in HELD_OUT for c in t.concepts.values()
    }


def test_the_recipe_that_is_measured_is_the_templates():
    nodes = json.loads((ROOT / "workflows/api/train_auto.json").read_bytes()).values()
    widgets = {name: value for node in nodes for name, value in node["inputs"].items()}
    widgets |= {"learning_rate": "auto" * widgets["auto_learning_rate"], "preservation_weight": widgets["weight"]}
    widgets |= {"lr_scheduler": "constant_with_warmup", "lr_warmup_steps": widgets["warmup_steps"] / 1500}
    assert {key: widgets[key] for key in AUTO_RECIPE} == AUTO_RECIPE
