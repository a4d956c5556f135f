import json

import pytest

from anima_core.base.errors import AnimaError
from anima_core.interop.prompt_file import parse_prompts, prompts_text, read_prompts
from anima_core.interop.run_file import read_run_file
from anima_core.pipeline.prompts import Prompt

WANT = (Prompt("a cat, well--fed", "blurry, (bad:1.2)", 768, 512, 2**64 - 1, 20, 3.5, 2), Prompt("初音 #1", width=768))
LINES = f"""# mine

a cat, well--fed --w 768 --H 512 --n blurry, (bad:1.2) --d {2**64 - 1} --s 20 --l 3.5 --fs 2
 初音 #1 —w 768
"""
TOML = f"""[prompt]
width = 768
[[prompt.subset]]
prompt = 'a cat, well--fed'
negative_prompt = 'blurry, (bad:1.2)'
height = 512
seed = {2**64 - 1}
sample_steps = 20
scale = 3.5
flow_shift = '2'
[[prompt.subset]]
prompt = '初音 #1'
"""
FORMS = {
    "txt": LINES,
    "toml": TOML,
    "json": json.dumps([json.loads(prompts_text(WANT))[0], "初音 #1 --w 768"]),
    "JSON": prompts_text(WANT),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_each_form(tmp_path, form, encoding):
    (file := tmp_path / f"prompts.{form}").write_bytes(FORMS[form].replace("\n", "\r\n").encode(encoding))
    assert read_prompts(file, pytest.fail) == WANT


def test_a_line_wins_over_the_defaults_and_other_models_options_are_noted(observer):
    got = parse_prompts("a --n --ss ddim --g 3\n--d -1", observer.note, {"negative_prompt": "bad", "scale": 2})
    assert got == (Prompt("a", scale=2), Prompt("", "bad", scale=2))
    assert all(word in observer.text for word in ("sample_sampler", "guidance_scale", "-1 is taken as 0"))


@pytest.mark.parametrize(
    ("form", "content", "message"),
    [
        ("txt", "a\nb --steps 3", "Line 2: --steps is no option"),
        ("txt", "a --w wide", "width is 'wide'"),
        ("txt", "a --w", "needs a value"),
        ("txt", "a --w 99999", "from 1 to 8192"),
        ("txt", "a --s 0", "steps must be"),
        ("txt", "a prompt with a stray zero\0 in it.", "binary data"),
        ("txt", "a\n" * 201, "from 1 to 200 prompts"),
        ("json", '{"prompt": "a"}', "a list of prompts"),
        ("json", '[{"prompt": "a", "sede": 1}]', "Prompt 1: unknown key 'sede'. Did you mean 'seed'"),
        ("json", '[{"seed": 1}]', "no prompt"),
        ("json", "[1]", "a line of text"),
        ("json", '["a",]', "not valid JSON"),
        ("toml", "prompt = 'a'", "prompt.subset"),
    ],
)
def test_a_mistake_names_the_file_and_the_place(tmp_path, form, content, message):
    (file := tmp_path / f"prompts.{form}").write_text(content)
    with pytest.raises(AnimaError, match=rf"prompts\.{form}.*{message}"):
        read_prompts(file, print)


@pytest.mark.parametrize(("word", "prompt"), [("rin (z)", r"safe, rin \(z\), smile"), ("", "safe, smile")])
def test_a_run_files_previews_get_the_datasets_trigger_or_lose_the_mark(run_file, tmp_path, word, prompt):
    (tmp_path / "prompts.txt").write_text("safe, [trigger], smile")
    run = read_run_file(run_file(f"sample_prompts = 'prompts.txt'\ntrigger_word = '{word}'"), print)
    assert run.settings.previews.prompts[0].prompt == prompt
