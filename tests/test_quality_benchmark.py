"""The judge is right about exact drawings, and its tasks are apart."""

import numpy as np
import pytest
import torch

from anima_core.demo.drawings import BACKGROUNDS
from anima_core.families.anima.toy_profile import TOY_PROFILE
from benchmarks.quality_rig.judge import judged, scenes_of
from benchmarks.quality_rig.tasks import DESIGN, HELD_OUT, UNRELATED
from benchmarks.quality_rig.things import Pose, Thing, picture

HOUSE, _, ROBOTS, *_ = DESIGN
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
    assert not {scene.prompt for scene in UNRELATED} & {*TOY_PROFILE.preserved, *TOY_PROFILE.unrelated}
    assert not {c for task in DESIGN for c in task.concepts.values()} & {
        c for t in HELD_OUT for c in t.concepts.values()
    }
