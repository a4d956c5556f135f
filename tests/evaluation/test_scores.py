"""What each score sees, on drawn images, and what the scores recommend."""

import random
from pathlib import Path

import pytest

from anima_core import EvaluationSettings
from anima_core.demo.drawings import BACKGROUNDS, CONCEPT, random_scene
from anima_core.evaluation.scoring.embedding import load_embedder
from anima_core.evaluation.scoring.measuring import measure
from anima_core.evaluation.scoring.probes import CAPTION, SETTING, UNRELATED, Probe, Reference, Suite
from anima_core.evaluation.scoring.report import Report, Scored, Scores, has_stalled
from anima_core.jobs.evaluating import embedder_for


def scenes(seed, subjects, backgrounds):
    rng = random.Random(seed)
    return [random_scene(rng, *pair).draw() for pair in zip(subjects, backgrounds, strict=True)]


@pytest.mark.parametrize("is_real", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_each_fault_shows_in_its_own_score(shared, is_real):
    embedder = embedder_for(EvaluationSettings()) if is_real else load_embedder(shared["evaluation_encoder"])
    concept, shapes, white = [CONCEPT] * 3, ["circle", "star", "cross"], ["white"] * 3
    kinds = (SETTING, "a"), (CAPTION, "a"), (UNRELATED, "")
    suite = Suite(tuple(Probe(*kind, None) for kind in kinds for _ in white), (Reference(None, "a"),) * 3, ("a",))
    dataset, others = scenes(0, concept, white), scenes(1, shapes, BACKGROUNDS)
    base = {SETTING: scenes(2, shapes, BACKGROUNDS), CAPTION: scenes(3, shapes, white), UNRELATED: others}
    good = base | {SETTING: scenes(2, concept, BACKGROUNDS), CAPTION: scenes(3, concept, white)}

    def features(images):
        return embedder.embed([image for kind, _ in kinds for image in images[kind]], 64)

    def scores(images):
        return measure(suite, embedder.embed(dataset, 64), features(base), features(images))

    before, best = scores(base), scores(good)
    assert (before.drift, before.copying, before.obedience, before.overall) == (0, 0, 1, 0)
    assert best.likeness > before.likeness and best.drift == 0 and best.obedience > 0.95 and best.copying < 0.4
    bleeding, copying = scores(good | {UNRELATED: scenes(4, concept, white)}), scores(good | {CAPTION: dataset})
    deaf = scores(good | {SETTING: scenes(2, concept, white)})
    assert bleeding.drift > 0.4 and copying.copying == 1 and deaf.obedience < 0.5
    assert max(one.overall for one in (bleeding, copying, deaf)) < best.overall


def scored(likeness, overall=0.0, drift=0.0, copying=0.0, obedience=1.0):
    by_trigger = likeness if isinstance(likeness, dict) else {"a": likeness}
    return Scores(sum(by_trigger.values()) / len(by_trigger), drift, copying, obedience, overall, by_trigger)


def report(base, *scores):
    checkpoints = [Scored(step, Path(f"{step}.safetensors"), one) for step, one in enumerate(scores, 1)]
    return Report(Path("result.safetensors"), scored(base), checkpoints)


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ({"drift": 0.6}, "changes other prompts more (drift 0.60, against 0.00)"),
        ({"copying": 0.9}, "copies more"),
        ({"obedience": 0.3, "drift": 0.1}, "follows prompts less"),
    ],
)
def test_the_reason_names_what_the_likest_checkpoint_has_lost(fault, said):
    found = report(0.4, scored(0.5, 0.1), scored(0.7, 0.5), scored(0.8, 0.3, **fault))
    assert found.recommended.name == "2.safetensors" and found.has_learned
    assert (
        "step 2 raises likeness from 0.40 to 0.70, while step 3 reaches 0.80" in found.reason and said in found.reason
    )


def test_a_run_that_learned_nothing_says_so():
    found = report(0.4, scored(0.41, 0.01), scored(0.39))
    assert not found.as_json()["has_learned"] and found.best.step == 2 and "(recommended)" not in found.as_text()
    assert found.reason.startswith("No checkpoint") and "train longer" in found.reason
    assert "lower the learning rate" in report(0.4, scored(0.2, drift=0.9)).reason
    assert "no other checkpoint was scored" in report(0.4, scored(0.7, 0.5)).reason


def test_a_checkpoint_must_have_learned_every_trigger_that_another_has():
    base, one_sided, even = {"a": 0.4, "b": 0.4}, scored({"a": 0.9, "b": 0.4}, 0.4), scored({"a": 0.6, "b": 0.6}, 0.3)
    found = report(base, one_sided, even)
    assert found.best.step == 2 and "neglects a trigger" in found.reason
    assert found.as_json()["checkpoints"][0]["likeness_by_trigger"] == {"a": 0.9, "b": 0.4}
    assert "has not learned 'b'" in report(base, one_sided).reason
    assert not has_stalled(scored(base), [one_sided] * 3, 1) and has_stalled(scored(base), [even] * 2, 1)
