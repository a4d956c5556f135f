"""Captions as taggers and people leave them: their endings, JSON fields and separators."""

import json

import pytest

from anima_core.data.sources.caption_reading.separators import other_separator
from anima_core.data.sources.captions import CaptionSettings
from anima_core.data.sources.dataset import Source
from anima_core.data.sources.report import as_json
from anima_core.data.sources.scan import scan

from ..helpers import put


def scanned(folder, images, files, **options):
    """The captions, and the problems by file name. Each file holds its own name, unless a dict gives its text."""
    for name in images.split():
        put(folder / name)
    for name, text in (files if isinstance(files, dict) else {name: name for name in files.split()}).items():
        (folder / name).write_text(text, encoding="utf-8")
    dataset = scan([Source(folder, **options)])
    assert all(p.message in dataset.report() for p in dataset.problems)
    assert [p["message"] for p in as_json(dataset)["problems"]] == [p.message for p in dataset.problems]
    return [item.caption for item in dataset.items], {p.path.name: p.message for p in dataset.problems}


@pytest.mark.parametrize(
    ("ending", "name"),
    [
        ("_nl.txt", "a_nl.txt"),
        ("_NL.txt", "A_nl.TXT"),
        ("-long.caption", "a.png-long.caption"),
        ("_words", "a_words"),
        ("nl.txt", "a.nl.txt"),
        ("nl.txt", "anl.txt"),
        (".en.txt", "a.en.txt"),
        ("*.florence ", "a.florence"),
    ],
)
def test_any_ending_is_preferred_to_txt(tmp_path, ending, name):
    assert scanned(tmp_path, "a.png", f"a.txt {name}", caption_extension=ending) == ([name], {})


def test_an_ending_that_no_file_has_is_named_with_what_is_trained_instead(tmp_path):
    captions, problems = scanned(tmp_path, "a.png", "a.txt", caption_extension="_nl.txt")
    assert captions == ["a.txt"] and all(part in problems[tmp_path.name] for part in ("_nl.txt", "the .txt files"))
    captions, problems = scanned(tmp_path, "b.png", "b_nl.txt", caption_extension="_nl.txt")
    assert problems == {"a.png": "it has no _nl.txt file, so its .txt file is trained"}


def test_the_default_ending_stands_for_the_usual_ones_and_hints_at_others(tmp_path):
    captions, problems = scanned(tmp_path, "a.png b.png", "a.caption b_nl.txt")
    assert captions == ["a.caption", ""] and problems.keys() == {"b.png"}
    assert "If the _nl.txt files are captions, set caption_extension" in problems["b.png"]


def test_each_caption_without_an_image_is_named(tmp_path):
    kept = "a.txt b.txt a.caption a.png.tags a_nl.txt a-mine.txt b-mine.txt README.txt sample_prompts.txt notes.json"
    lone = "lost.txt GONE.Caption a_2.txt a_sleeping.txt ab.txt a.jpg.txt sub/a.txt"
    (tmp_path / "sub").mkdir()
    _, problems = scanned(tmp_path, "a.png b.png", f"{kept} {lone}")
    assert problems.keys() == set(lone.replace("sub/", "").split()) and "no image" in problems["lost.txt"]


@pytest.mark.parametrize("ending", ["_nl.txt", ".json"])
def test_a_lone_caption_with_the_chosen_ending_is_named(tmp_path, ending):
    files = dict.fromkeys((f"a{ending}", f"lost{ending}", "meta_cap.json"), '"x"')
    assert scanned(tmp_path, "a.png", files, caption_extension=ending)[1].keys() == {f"lost{ending}"}


TECHNICAL = {
    "url": "https://example.com/a.png",
    "Source": "www.example.com/post/1",
    "sha256": "9f" * 32,
    "fingerprint": "0a1b2c3d" * 4,
    "original": "C:\\sets\\my cat.png",
    "size": [64, 64],
    "dimensions": "640x480",
    "weight": "1.2 MB",
    "status": "success",
    "taken": "2024-05-01T10:00:00Z",
    "meta": {"caption_model": "some-captioner", "width": 64, "created_at": "Monday"},
}


@pytest.mark.parametrize(
    ("record", "want"),
    [
        ({"tags": ["b", "a"], "Caption": ["a", "two"]}, "a\ntwo, b, a"),
        (
            {"nl": "She naps.", "tags": ["2024"], "artist": "@me", "count": "1girl", "quality": "good, safe"},
            "good, safe, 1girl, @me, 2024, She naps.",
        ),
        (
            {
                "fixed": {"series": "tides"},
                "character": {"name": "ona", "variant": "", "full": "ona"},
                "from_path": {"extra_tags": ["hat"]},
                "ai_output": {"count": "1girl", "appearance": ["hat", "braid"], "nl": "She naps."},
            },
            "1girl, ona, tides, hat, braid, She naps.",
        ),
        ({"tags": {"general": ["fur"], "meta": ["sketch"]}, "info": {"trigger": "sks"}}, "sks, fur, sketch"),
        (
            {"rating": {"general": 0.2, "sensitive": 0.3}, "general": {"hat": 0.9}, "character": {"ona": 1}},
            "sensitive, ona, hat",
        ),
        ({"tags": [{"name": "hat", "confidence": 0.9, "category": "general"}], "labels": [["sea", 0.5]]}, "hat, sea"),
        (
            {"tag_string": "1girl ona red_hat", "tag_string_character": "ona", "rating": "g", "fav_count": 3},
            "ona, 1girl, red_hat",
        ),
        ({"<MORE_DETAILED_CAPTION>": "A cat."}, "A cat."),
        ({"prompt": "a cat"}, "a cat"),
        (
            {
                "style_description": {"medium": "ink", "color_palette": ["#102030"]},
                "parts": {"elements": [{"type": "obj", "bbox": [1, 2, 3, 4], "desc": "a cat"}]},
            },
            "ink, a cat",
        ),
        ({"appearance": {"height": "tall", "body_type": "slim"}, "hairColor": "red"}, "tall, slim, red"),
        ({"caption": "a cat https://example.com/x?a=1 asleep", "tags": [":/", "64x64", "a.png"]}, "a cat asleep, :/"),
    ],
)
def test_json_gives_all_its_caption_text_and_nothing_technical(tmp_path, record, want):
    for more in ({}, TECHNICAL):
        files = {"a.JSON": json.dumps(more | record)}
        assert scanned(tmp_path, "a.png", files, caption_extension=".json") == ([want], {})


@pytest.mark.parametrize(
    ("record", "want"),
    [
        ("a cat", "a cat"),
        ([{"generated_text": "a cat"}], "a cat"),
        ({"cat": 0.9, "hat": 0.4, "sea": 0.5}, "cat, hat, sea"),
    ],
)
def test_json_without_named_fields(tmp_path, record, want):
    assert scanned(tmp_path, "a.png", {"a.json": json.dumps(record)}, caption_extension="json") == ([want], {})


def test_other_text_in_json_is_left_out_and_named(tmp_path):
    record = {
        "caption": "a cat",
        "prompt": "Describe it.",
        "negative_tags": ["blurry"],
        "extra": {"remark": "redo", "same": "a cat"},
        "user": {"name": "me", "description": "I draw."},
        "general": {"dog": 0.1},
        "source_tags": ["pet"],
        "labels": {"hat": 95},
    }
    captions, problems = scanned(tmp_path, "a.png", {"a.json": json.dumps(record)}, caption_extension=".json")
    fields = "prompt, negative_tags, extra.remark, user.description, general (scores under 0.35), source_tags, labels"
    assert captions == ["a cat"] and f"leaves out the JSON fields {fields}." in problems["a.png"]


def test_a_metadata_file_trains_what_sd_scripts_would_and_names_the_rest(tmp_path):
    records = {"a": {"tags": ["x", "y"], "artist": "me", "image_size": [64, 64]}, "b": {"nl": "A cat."}}
    options = {"metadata_file": tmp_path / "m.json", "captions": CaptionSettings(separator=";")}
    captions, problems = scanned(tmp_path, "a.png b.png", {"m.json": json.dumps(records)}, **options)
    assert captions == ["x; y", "A cat."] and problems.keys() == {"a.png"} and "fields artist." in problems["a.png"]


@pytest.mark.parametrize(
    ("separator", "joiner"), [(";", "; "), (", ", ", "), (" | ", " | "), (" ", " "), ("\n", "\n"), ("、", "、 ")]
)
def test_parts_are_joined_by_their_separator(separator, joiner):
    settings = CaptionSettings("sks", separator=separator, shuffle=True)
    texts = settings.texts(separator.join(["tall,thin", "coat", "rain"]))
    assert len(set(texts)) > 1
    assert all(sorted(text.split(joiner)) == ["coat", "rain", "sks", "tall,thin"] for text in texts)


def test_tags_between_spaces_stay_whole_when_their_underscores_are_cleaned():
    texts = CaptionSettings(separator=" ", shuffle=True, clean_underscores=True).texts("red_hat blue_sky")
    assert set(texts) == {"red hat blue sky", "blue sky red hat"}


@pytest.mark.parametrize(
    ("caption", "mark"),
    [
        ("1girl red_hat looking_at_viewer smile", " "),
        ("1boy solo smile outdoors", " "),
        ("red_hat green_eyes", " "),
        ("cloud sky no_humans scenery", " "),
        ("sks, red_hat green_eyes open_mouth smile", " "),
        ("1girl red_hat smile\nShe stands on a pier, and waves at the boats.", " "),
        ("女の子\u3000長い髪\u3000笑顔", "\u3000"),
        ("1girl，red hat，smile", "，"),
        ("1girl，smile", "，"),
        ("1girl, solo, red hat，smile，outdoors", "，"),
        ("1girl，red hat，smile，她站在海边看着远处的船。", "，"),
        ("女孩，长发，蓝色眼睛，微笑，看着观众", "，"),
        ("女の子、ツインテール、セーラー服、カメラ目線", "、"),
        ("1girl; red hat; smile", ";"),
        ("1girl | red hat | smile", "|"),
        ("1girl\tred hat\tsmile", "\t"),
        *(
            (caption, "")
            for caption in (
                "A tall man in a red coat walks through light rain.",
                "young woman wearing red dress",
                "a photo of my_dog and my_cat on the beach",
                "ohwx_man riding red bicycle",
                "1girl standing in the rain",
                "ein Mädchen steht am Meer",
                "1girl, red_hat, ;), |_|, fate/stay night, score_9 score_8_up score_7_up",
                "1girl, ona (tides), {red|green|blue} hat",
                "{cat|dog|bird}",
                "a cat ||| a dog ||| a bird",
                "It rains; he waits; nobody comes.",
                "一个女孩站在海边，微笑着看向镜头，背景是夕阳。",
                "一个女孩站在海边，微笑着看向镜头",
                "夕阳西下，海风轻拂，少女独自站在码头",
                "夕阳西下，海风轻拂",
                "少女 Mira 微笑， 海边 夕阳。",
                "她有长发、蓝眼睛、红围巾和白裙子。",
                "夕方、少女が桟橋に立って、手を振っている",
                "한 소녀가 바닷가에 서 있다",
                "A girl stands on a pier，smiling，looking at viewer",
                "sks",
                "",
            )
        ),
    ],
    ids=lambda value: "",
)
def test_tags_between_another_separator_are_told_from_sentences(caption, mark):
    assert other_separator(caption, CaptionSettings(shuffle=True, wildcards=True, keep_separator="|||")) == mark


@pytest.mark.parametrize(("text", "mark"), [("1girl red_hat smile", " "), ("1girl，red hat，smile", "，")])
def test_the_warning_names_the_separator_that_ends_it(tmp_path, text, mark):
    def problems(**settings):
        return scanned(tmp_path, "a.png", {"a.txt": text}, captions=CaptionSettings(**settings))[1]

    assert f'caption_separator = "{mark}"' in problems(tag_dropout=0.1)["a.png"]
    assert problems() == problems(shuffle=True, separator=mark) == {}


def test_commas_are_reported_only_where_the_chosen_separator_is_missing():
    settings = CaptionSettings(shuffle=True, separator=";")
    captions = "1girl, red hat, smile", "a tall, thin man; a red, worn coat", "a tall, thin, old man"
    assert [other_separator(caption, settings) for caption in captions] == [",", "", ""]
