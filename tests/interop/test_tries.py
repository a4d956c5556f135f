"""A sweep's values, the runs that follow from them, and their names. Nothing is trained."""

from pathlib import Path

import pytest

from anima_core import AnimaError, read_run_file
from anima_core.base.files import require_file_name
from anima_core.interop.flags import parse_flags
from anima_core.interop.run_keys import RUN_KEYS
from anima_core.interop.tries import combinations, parse_tries
from anima_core.jobs.sweeps.names import run_name
from anima_core.jobs.sweeps.overriding import with_keys
from anima_core.jobs.sweeps.planning import plan_sweep
from anima_core.runs.folder import result_of

ARGUMENTS = "network_args = ['rank_dropout=0.1', 'blocks=0']\noptimizer_args = ['betas=0.8,0.9 weight_decay=0.5']\n"


@pytest.fixture
def plan(run_file, observer):
    def plan(*tries, more=ARGUMENTS):
        file = run_file(more)

        def read(choices, note):
            return read_run_file(file, note, flags={choice.key: choice.value for choice in choices})

        return [trial.run for trial in plan_sweep(parse_tries(tries), read, observer.note).trials]

    return plan


def names(*tries):
    return [run_name("a", choices) for choices in combinations(parse_tries(tries))]


@pytest.mark.parametrize(
    ("written", "found", "expected"),
    [
        ("learning_rate=auto,1e-4", lambda run: run.settings.optimizer.auto_rate, [True, False]),
        (" steps = 5, 1e3 ", lambda run: run.settings.steps, [5, 1000]),
        ("--preservation-weight=0,1", lambda run: run.settings.preservation.weight, [0, 1]),
        ("resolution=32,[64,32],32x64", lambda run: run.sources[0].buckets.resolution, [(32, 32), (64, 32), (32, 64)]),
        ("flip=true,False", lambda run: run.sources[0].pictures.flip, [True, False]),
        ("caption_prefix='a, b',it's,\"\"", lambda run: run.sources[0].captions.prefix, ["a, b", "it's", ""]),
        ("betas=(0.5,0.6),'0.7,0.8'", lambda run: run.settings.optimizer.betas, [(0.5, 0.6), (0.7, 0.8)]),
        ("network_args.rank_dropout='',0.2", lambda run: run.settings.lora.rank_dropout, [0, 0.2]),
        ("network_args=algo=lokr,['algo=loha','blocks=0']", lambda run: run.settings.lora.kind, ["lokr", "loha"]),
        ("preservation_prompts=['a, b'],['c']", lambda run: run.settings.preservation.prompts, [("a, b",), ("c",)]),
    ],
)
def test_any_key_is_tried(plan, written, found, expected):
    more = ARGUMENTS + "preservation_weight = 1" * ("prompts" in written)
    assert list(map(found, plan(written, more=more))) == expected


def test_an_entry_keeps_the_others_and_is_also_a_flag(plan, run_file):
    runs = plan("optimizer_args.weight_decay=0,0.1", "rank_dropout=0,0.2")
    assert {(run.settings.optimizer.betas, run.settings.lora.targets.blocks) for run in runs} == {((0.8, 0.9), "0")}
    words = ["--optimizer_args.weight_decay", "0.1", "--network_args.rank_dropout=0.2", "x.toml"]
    plain, flags = parse_flags([*words, "--output_name", "mine-rank_dropout=0.2-weight_decay=0.1"])
    assert plain == ["x.toml"] and read_run_file(run_file(ARGUMENTS), print, flags=flags) == runs[-1]


@pytest.mark.parametrize(
    ("tries", "message"),
    [
        (["learning_rat=1,2"], "Did you mean 'learning_rate'"),
        (["lr=1,2"], "Write learning_rate"),
        (["network_args.rank_dropot=0,0.1"], "Did you mean 'rank_dropout'"),
        (["optimizer_args.d_coef=1,2"], "no argument 'd_coef'"),
        (["seed"], "must be a key and its values"),
        (["seed=1"], "two values or more"),
        (["seed=1,"], "empty value"),
        (["resolution=[64,32"], "not closed"),
        (["betas=0.9,0.99"], "in brackets"),
        (["learning_rate=1e-4,0.0001"], "one value twice"),
        (["rank=1,2", "network_dim=3,4"], "tried twice"),
        ([f"{key}=1,2,3,4,5" for key in ("seed", "rank", "steps")], "125 runs"),
        (["output_name=a,b"], "where a run goes"),
        (["clip_skip=1,2"], "no effect: it is for models other than Anima"),
        (["mlp_lr=1,2"], "no effect: it is for full fine-tunes"),
        (["save_every_n_steps=1,2"], "identical runs"),
        (["huber_c=0.1,0.2"], "identical runs"),
        (["steps=5,6", "epochs=1,2"], "steps=5, 6 would give identical runs"),
        (["seed=1,2", "rank=2,0,x"], "(?s)2 problems.*With rank=0: .*With rank=x: "),
    ],
)
def test_mistakes_are_named(plan, tries, message):
    with pytest.raises(AnimaError, match=message):
        plan(*tries)


def test_a_key_that_the_dataset_file_overrules_is_refused(plan, pictures):
    tables = f"[[datasets]]\nresolution = 64\nbatch_size = 1\n[[datasets.subsets]]\nimage_dir = '{pictures}'"
    for written in ("resolution=64,32", "batch_size=1,2"):
        with pytest.raises(AnimaError, match="the dataset's own"):
            plan(written, more=tables)


def test_a_name_follows_from_its_own_values_alone():
    first = names("learning_rate=1e-4,1e30", "rank=8", "optimizer=AdamW", "resolution=64")
    assert first[0] == "a-learning_rate=0.0001-network_dim=8-optimizer_type=adamw-resolution=64"
    again = names("resolution=[64,64]", "optimizer_type=adamw", "network_dim=4,8", "learning_rate=0.0001,1e+30")
    assert set(first) < set(again) and "=1e30-" in first[1]


def test_names_are_distinct_and_safe_on_any_system():
    values = ["cat", "Cat", "../x", "a:b", "a/b", "猫", "犬", "x.", "x-best", "x-000001", "x_2", "a.safetensors", "''"]
    found = names(f"trigger_word={','.join(values)},{'y' * 300},{'y' * 301}")
    found += [run_name("é" * 90, choices) for choices in combinations(parse_tries(["seed=1,123456"]))]
    assert len({name.casefold() for name in found}) == len(found)
    for name in found:
        require_file_name("It", name)
        assert len(name.encode()) <= 100 and result_of(Path(f"{name}.safetensors")).stem == name


def test_keys_change_a_run_without_a_file_as_they_change_a_file(run_file, tmp_path):
    (tmp_path / "kept.txt").write_text("a cat")
    file, located = run_file(ARGUMENTS + "lr_scheduler = 'cosine'\nmax_grad_norm = inf\ncaption_suffix = 'x'"), []
    flags = {"learning_rate": "auto", "network_args.algo": "lokr", "resolution": "32", "extra_resolutions": "64"}
    flags |= {"flip_aug": True, "caption_suffix": "", "dataset_repeats": "2", "t5_max_token_length": "9"}
    flags |= {"preservation_prompts": str(tmp_path / "kept.txt"), "train_data_dir": str(tmp_path)}
    base = read_run_file(file, print)
    changed = with_keys(base, flags, lambda key, path: located.append(key) or path, print)
    assert changed == read_run_file(file, print, flags=flags) and with_keys(base, {}, None, print) == base
    assert sorted(located) == ["preservation_prompts", "train_data_dir"]


def test_no_key_takes_a_path_past_the_check(run_file):
    def refuse(key, path):
        raise AnimaError("refused")

    base = read_run_file(run_file(), print)
    for key, field in RUN_KEYS.fields.items():
        try:
            takes_path = "Path(" in repr(field.parser("/elsewhere"))
        except (ValueError, AnimaError):
            continue
        if takes_path:
            with pytest.raises(AnimaError, match=r"refused|cannot be changed"):
                with_keys(base, {key: "/elsewhere"}, refuse, print)
