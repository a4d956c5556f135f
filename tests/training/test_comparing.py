"""Finding a run's checkpoints, and drawing them side by side."""

import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from anima_core.base.errors import AnimaError
from anima_core.data.media import lettering
from anima_core.evaluation.grid import Heading, Row, cell_of, labelled_grid, parse_strengths, require_room
from anima_core.runs.folder import Checkpoint, spread
from anima_core.training.checkpoints.saved import checkpoints_of_run
from anima_core.training.settings import SaveSettings


def labels(result):
    return [(one.label, one.path.stem) for one in checkpoints_of_run(result)]


def test_an_extended_run_has_the_first_ones_checkpoints_and_a_different_run_does_not(run):
    saving = SaveSettings(2)
    first, longer, other = run(saving=saving), run(saving=saving, steps=5), run(saving=saving, seed=1)
    assert labels(first.path) == [("step 2", "a-step000002"), ("step 3, final", "a")]
    assert labels(longer.path) == [
        ("step 2", "a-step000002"),
        ("step 3", "a"),
        ("step 4", "a_2-step000004"),
        ("step 5, final", "a_2"),
    ]
    assert [stem for _, stem in labels(other.path)] == ["a_3-step000002", "a_3"]


def test_the_best_is_marked_once_and_an_unfinished_run_has_no_final(run, cache_of, pictures, tmp_path):
    run(steps=9, stop_at=3, saving=SaveSettings(1), data=cache_of(pictures, validation_split=0.25))
    found = checkpoints_of_run(tmp_path / "a.safetensors")
    assert [one.step for one in found] == [1, 2, 3] and not any("final" in one.label for one in found)
    (best,) = (one for one in found if "best" in one.label)
    assert best.validation_loss == min(one.validation_loss for one in found if one.validation_loss)


def test_sd_scripts_names_and_files_without_metadata(tmp_path):
    for stem in ("my [x]-000002", "my [x]-000010", "my [x]", "my [x] too", "s-step00000100", "s-step00000020"):
        save_file({"x": torch.zeros(1)}, tmp_path / f"{stem}.safetensors")
    assert [label for label, _ in labels(tmp_path / "my [x].safetensors")] == ["epoch 2", "epoch 10", "my [x], final"]
    assert [label for label, _ in labels(tmp_path / "s.safetensors")] == ["step 20", "step 100"]


def test_a_name_that_ends_like_a_checkpoints_is_a_run_of_its_own(run):
    plain, dated = run("mia"), run("mia-202612", saving=SaveSettings(2))
    assert labels(plain.path) == [("step 3, final", "mia")]
    assert labels(dated.path) == [("step 2", "mia-202612-step000002"), ("step 3, final", "mia-202612")]


def test_a_choice_always_has_the_last_and_the_best():
    for count in range(1, 14):
        for most in range(2, 8):
            for best in range(count):
                chosen = spread([Checkpoint(None, step, "", is_best=step == best) for step in range(count)], most)
                steps = [one.step for one in chosen]
                assert steps == sorted(set(steps)) and len(steps) == min(count, most) and {best, count - 1} <= {*steps}


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("", [1]),
        ("0.5,0.75 1;1", [0.5, 0.75, 1]),
        ("０.５，１", [0.5, 1]),
        ("-1, 0, .5,", [-1, 0, 0.5]),
        ("0,0.5,1,2", [0, 0.5, 1, 2]),
    ],
)
def test_strengths_as_people_type_them(written, meant):
    assert parse_strengths(written) == meant


@pytest.mark.parametrize("written", ["0,5", "1,5", "0.2, 0,5", "0,5; 0,8", "half", "nan", "0.5-1"])
def test_strengths_that_could_be_misread_are_refused(written):
    with pytest.raises(AnimaError, match="decimal points"):
        parse_strengths(written)


def test_each_picture_is_under_its_heading_and_every_label_is_written():
    colours = [[(200, 0, 0), (0, 200, 0)], [(0, 0, 200), (200, 200, 0)]]

    def grid(title="run", heading="step 1", detail="0.1", label="長い prompt " * 80):
        sizes = ((800, 400), (64, 64))
        rows = [Row(label, [Image.new("RGB", s, c) for c in row]) for row, s in zip(colours, sizes, strict=True)]
        return labelled_grid(title, [Heading("base"), Heading(heading, detail)], rows, 200)

    def box(colour):
        pixels = torch.frombuffer(bytearray(image.tobytes()), dtype=torch.uint8).view(image.height, image.width, 3)
        ys, xs = (pixels == torch.tensor(colour)).all(2).nonzero().T.tolist()
        return min(xs), min(ys), max(xs) + 1 - min(xs), max(ys) + 1 - min(ys)

    image = grid()
    (a, b), (c, d) = ([box(colour) for colour in row] for row in colours)
    assert a[0] == c[0] < b[0] == d[0] and a[1] == b[1] < c[1] == d[1]
    assert (a[2:], d[2:]) == ((200, 100), (160, 160))
    for change in ("title", "heading", "detail", "label"):
        assert grid(**{change: "other"}).tobytes() != image.tobytes()


def test_a_grid_that_is_too_large_is_refused():
    with pytest.raises(AnimaError, match="Lower cell_size"):
        require_room([cell_of((1024, 1024), 0)] * 10, 10)


@pytest.mark.parametrize("text", ["赤星", "한국", "ไท", "Пр"])
@pytest.mark.parametrize("installed", [(), ("DejaVuSans.ttf",)])
def test_labels_in_any_script_are_drawn_without_a_font_for_it(monkeypatch, text, installed):
    monkeypatch.setattr(lettering, "_SYSTEM_FONTS", installed)
    first, second = (labelled_grid("", [Heading("")], [Row(one, [Image.new("RGB", (8, 8))])]) for one in text)
    assert first.tobytes() != second.tobytes()
