"""Files that are nested or expand without bound are refused before anything recurses into them."""

import pytest

from anima_core.base.errors import AnimaError
from anima_core.interop.dataset_file import read_dataset_file
from anima_core.interop.importers import import_config
from anima_core.interop.prompt_file import read_prompts
from anima_core.interop.run_file import read_run_file

KEY = ".".join("a" * 3000)
SHORT_KEY = ".".join("a" * 90)
TOML = [
    f"{KEY} = 1",
    f"[{KEY}]",
    f"x = {{{KEY} = 1}}",
    " . ".join(['"a.\\""', "'b'"] * 1500) + " = 1",
    f"{SHORT_KEY} = " + f"{{{SHORT_KEY} = " * 30 + "1" + "}" * 30,
    "seed = " + "[" * 3000 + "]" * 3000,
]
JSON = ['{"seed":' * depth + "1" + "}" * depth for depth in (900, 100_000)]


def doubling(line):
    return "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {line.replace('@', f'*a{n}')}\n" for n in range(40))


@pytest.mark.parametrize("read", [read_run_file, read_dataset_file, read_prompts, lambda f, note: import_config(f)])
def test_deep_toml_is_refused(tmp_path, read):
    for text in TOML:
        (tmp_path / "a.toml").write_text(text)
        with pytest.raises(AnimaError, match="nested too deeply"):
            read(tmp_path / "a.toml", print)


@pytest.mark.parametrize("read", [read_run_file, read_prompts, lambda f, note: import_config(f)])
def test_deep_json_is_refused(tmp_path, read):
    for text in JSON:
        (tmp_path / "a.json").write_text(text)
        with pytest.raises(AnimaError, match="nested too deeply"):
            read(tmp_path / "a.json", print)


def test_yaml_that_is_deep_endless_or_huge_is_refused(tmp_path):
    for text, cause in {
        "config: " + "[" * 200 + "]" * 200: "nested too deeply",
        "config:\n" + "- " * 3000 + "a": "nested too deeply",
        "config: &a {process: [*a]}": "nested too deeply",
        doubling("[@, @]"): "expands to over",
        doubling("{<<: [@, @]}"): "expands to over",
    }.items():
        (tmp_path / "a.yaml").write_text(text)
        with pytest.raises(AnimaError, match=cause):
            import_config(tmp_path / "a.yaml")
