"""What each score sees, on drawn images, and what the scores recommend."""

import math
import random
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
from PIL import Image

from anima_core import AnimaError, EvaluationSettings, likeness
from anima_core.demo.drawings import BACKGROUNDS, CONCEPT, random_scene
from anima_core.evaluation.scoring.embedding import Features
from anima_core.evaluation.scoring.measuring import measure
from anima_core.evaluation.scoring.probes import CAPTION, SETTING, UNRELATED, Probe, Reference, Suite
from anima_core.evaluation.scoring.report import Report, Scored, has_stalled
from anima_core.evaluation.scoring.scores import Round, Scores, overall_of
from anima_core.jobs.evaluating import embedder_for


def scenes(seed, subjects, backgrounds):
    rng = random.Random(seed)
    return [random_scene(rng, *pair).draw() for pair in zip(subjects, backgrounds, strict=True)]


@pytest.fixture(scope="module", params=["stand-in", pytest.param("real", marks=pytest.mark.slow)])
def encoder_folder(request, shared):
    return shared["evaluation_encoder"] if request.param == "stand-in" else None


def measurer(encoder, kind, dataset, base):
    embedder = embedder_for(EvaluationSettings(encoder=encoder))
    kinds = (SETTING, "a"), (CAPTION, "a"), (UNRELATED, "")
    probes = tuple(Probe(*one, None, turn) for turn in range(3) for one in kinds)
    suite = Suite(probes, (Reference(None, "a"),) * len(dataset), ("a",), kind)

    def features(images):
        return Features.joined(embedder.embed(images[probe.kind][probe.turn], 64) for probe in probes)

    def scores(images, rounds=3, seen=(1, 1)):
        usual, drawn = (
            one._replace(tags=one.tags + p) for one, p in zip(map(features, (base, images)), seen, strict=True)
        )
        own = Features.joined(embedder.embed(image, 64) for image in dataset)
        return measure(suite, own, usual, drawn.at(range(3 * rounds)))

    return scores


SHAPES, WHITE = ["circle", "star", "cross"], ["white"] * 3
BASE = {
    SETTING: scenes(2, SHAPES, BACKGROUNDS),
    CAPTION: scenes(3, SHAPES, WHITE),
    UNRELATED: scenes(1, SHAPES, BACKGROUNDS),
}


def test_each_fault_shows_in_its_own_score(encoder_folder):
    concept = [CONCEPT] * 3
    dataset = scenes(0, concept, WHITE)
    scores = measurer(encoder_folder, "character", dataset, BASE)
    good = BASE | {SETTING: scenes(2, concept, BACKGROUNDS), CAPTION: scenes(3, concept, WHITE)}
    before, best = scores(BASE), scores(good)
    assert (before.drift, before.copying, before.obedience, before.overall) == (0, 0, 1, 0)
    assert best.likeness > before.likeness and best.drift == 0 and best.obedience > 0.95 and best.copying < 0.4
    bleeding, copying = scores(good | {UNRELATED: scenes(4, concept, WHITE)}), scores(good | {CAPTION: dataset})
    deaf = scores(good | {SETTING: scenes(2, concept, WHITE)})
    posed_alike = scores(good, seen=(0.9, 0.05))
    assert bleeding.drift > 0.1 and copying.copying == 1 and deaf.obedience < 0.5 and posed_alike.obedience < 0.2
    assert scores(good, seen=(0.1, 0)).obedience == best.obedience  # the base model ignores that request too
    assert max(one.overall for one in (bleeding, copying, deaf, posed_alike)) < best.overall
    assert scores(good, rounds=2).rounds == best.rounds[:2]


def test_a_style_may_change_backgrounds_and_not_subjects(encoder_folder):
    dark = scenes(2, SHAPES, ["black"] * 3)
    scores = measurer(encoder_folder, "style", dark, BASE | {SETTING: scenes(2, SHAPES, WHITE)})
    assert scores(BASE | {SETTING: dark[:1] * 3}).obedience < 0.7
    assert encoder_folder or scores(BASE | {SETTING: dark}).obedience > 0.95


def test_likeness_prefers_the_subject_on_a_new_background_to_a_stranger_on_the_datasets(encoder_folder):
    dataset = scenes(0, [CONCEPT] * 3, WHITE)
    candidates = scenes(5, [CONCEPT, "square"], ["grey", "white"])
    right, stranger = likeness("character", dataset, BASE[CAPTION], candidates, encoder_folder)
    assert right > stranger and likeness("character", dataset, BASE[CAPTION], candidates[:1], encoder_folder) == [
        pytest.approx(right, abs=1e-5)
    ]


def test_likeness_takes_any_images_and_names_a_mistake(shared):
    score = partial(likeness, encoder=shared["evaluation_encoder"])
    images = [Image.new(mode, (30, 200)) for mode in ("RGBA", "L", "P")]
    assert all(map(math.isfinite, score("style", images[:1], [], images) + score("concept", images, images, images)))
    assert score("style", images, images, []) == []
    with pytest.raises(AnimaError, match="character"):
        score("pose", images, images, images)
    with pytest.raises(AnimaError, match="no image"):
        score("style", [], images, images)


def in_rounds(*gains):
    rounds = tuple(Round(one, 1, 0, 0) for one in gains)
    return replace(scored(overall_of(rounds), overall_of(rounds)), rounds=rounds)


def test_paired_seeds_tell_apart_what_their_spread_would_hide():
    found = report(0, in_rounds(0.2, 0.5, 0.8), in_rounds(0.25, 0.55, 0.86), in_rounds(0.4, 0.4, 0.8))
    assert found.best.step == 2 and found.reason.endswith("3 seeds, it cannot be told apart from step 3.")


def test_a_few_lucky_images_make_a_contender_and_no_recommendation():
    found = report(0, in_rounds(0.9), in_rounds(0.6, 0.7), in_rounds(0.2), in_rounds(0.5))
    assert found.best.step == 2 and {one.step for one in found.contenders(1)} == {1, 2, 4}


def test_each_score_is_said_in_words():
    found = report(0, scored(0.7, 0.1, drift=0.74))
    assert "Likeness 0.70 (close to the dataset)" in found.verdict and "Drift 0.74 (very bad" in found.as_text()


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
