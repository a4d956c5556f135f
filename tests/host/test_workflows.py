import pytest
from PIL import Image

from anima_core.data.sources.captions import TRIGGER_PLACEHOLDER
from anima_core.demo.drawings import CONCEPT
from anima_core.demo.recognise import recognise
from anima_core.weights.tensor_file import open_weights
from tools.workflows.__main__ import FOLDER, generated_files
from tools.workflows.schema import breaks, inputs_of, ours, read_record, record_of
from tools.workflows.templates import TEMPLATES

from .graphs import MINIATURE, shipped

pytestmark = pytest.mark.host
TESTED_APART = ("demo", "doctor", "compare_checkpoints", "train_auto", "train_two_characters", "sweep")


def pictures(host, outcome, prefix=""):
    saved = (image for output in outcome.history["outputs"].values() for image in output.get("images", ()))
    names = (image["filename"] for image in saved if image["type"] == "output" and not image["subfolder"])
    return [Image.open(host.base / "output" / name) for name in names if name.startswith(prefix)]


def test_todays_nodes_keep_to_their_record(host):
    assert not list(breaks(read_record(), record_of(host.schemas)))


def test_the_record_templates_and_help_pages_match_todays_nodes(host):
    files = generated_files(host.schemas)
    assert set(FOLDER.rglob("*.json")) <= set(files)
    for path, text in files.items():
        assert path.read_text(encoding="utf-8") == text, "run python -m tools.workflows"


@pytest.mark.parametrize(
    "template",
    [name for name in TEMPLATES if name not in TESTED_APART and "_wan_" not in name],
)
def test_it_runs_on_small_models(host, folder, name, template, request):
    Image.open(folder / "0.png").save(host.base / "input/example.png")
    small, is_stock = {"width": 64, "height": 64}, "stock" in template
    files = request.getfixturevalue("stock_files") if is_stock else MINIATURE
    short = {"steps": 2, "rank": 2}
    prompt = shipped(
        template,
        AnimaLoader=files,
        UNETLoader={"unet_name": files["model"]},
        CLIPLoader={"clip_name": files["text_encoder"]},
        VAELoader={"vae_name": files["vae"]},
        Name={"value": name},
        AnimaDataset={"path": name, "resolution": 64},
        AnimaTrainLoRA=short,
        AnimaFineTune={"steps": 2},
        AnimaTrainLLLite={"steps": 2},
        AnimaBlankDataset={"resolution": 64},
        AnimaPreviewSettings={"steps": 1, "at_start": False},
        AnimaCompareCheckpoints=small | {"steps": 2},
        AnimaEulerSampler={"steps": 4},
        KSampler={"steps": 1},
        EmptyLatentImage=small,
    )
    outcome = host.run(prompt)
    if template == "check_dataset":
        assert any("3 images are cached" in "".join(o.get("text", ())) for o in outcome.history["outputs"].values())
        return
    if panels := {"train_slider": 5, "train_control": 2}.get(template):
        (preview,) = host.base.glob(f"output/*/sample/{name}-*.png")
        assert (
            Image.open(preview).size == (64 * panels, 64)
            and preview.parents[1].joinpath(f"{name}.safetensors").exists()
        )
        return
    saved = pictures(host, outcome)
    assert len(saved) == 1 + (template == "train_text_encoder_lora")
    assert all(len(set(picture.tobytes())) > 20 for picture in saved) and "no effect" not in outcome.log
    results = list(host.base.glob(f"output/*/{name}.safetensors"))
    assert len(results) == ("_to_" not in template)
    for result in results:
        assert open_weights(result).metadata["modelspec.trigger_phrase"] == "zork"
        assert ", zork, " in result.with_suffix(".prompts.json").read_text()
    if template == "train_lora":
        changes = {"AnimaLoader": files, "Name": {"value": name}, "AnimaCompareCheckpoints": small | {"steps": 1}}
        assert len(pictures(host, host.run(shipped("compare_checkpoints", **changes)))) == 1


@pytest.mark.parametrize("template", ["train_two_characters", "train_style_lora"])
def test_it_asks_for_a_trigger_word_and_runs_nothing(host, folder, name, template):
    prompt = shipped(template, TRIGGER_PLACEHOLDER, AnimaLoader=MINIATURE, AnimaDataset={"path": name})
    start = host.log_file.stat().st_size
    assert "Replace that with the word" in host.run(prompt, fails=True).error
    assert "Prompt executed" not in host.log(start)


def test_the_demo_runs_as_shipped_and_learns(host):
    outcome = host.run(shipped("demo"), seconds=900)
    assert len(pictures(host, outcome, "toadstool")) == 1
    folder = host.base / "output/loras/sample"
    before, after = (
        [recognise(Image.open(path)).subject for path in sorted(folder.glob(f"toadstool-step{step:06}-*"))]
        for step in (0, 600)
    )
    assert len(before) == 4 and CONCEPT not in before and after[:3] == [CONCEPT] * 3


def test_every_node_explains_itself(host):
    schemas = ours(host.schemas)
    assert len(schemas) >= 10
    for name, schema in schemas.items():
        assert schema["description"] and schema["search_aliases"] and all(schema["output_tooltips"]), name
        for one in inputs_of(schema):
            assert one.options.get("tooltip") and (one.kind != "FLOAT" or one.options.get("step")), (name, one.name)
            assert one.name not in ("seed", "noise_seed") or "control_after_generate" in one.options, name
    assert schemas["AnimaTrainLoRA"]["input"]["required"]["seed"][1]["control_after_generate"] == "fixed"
