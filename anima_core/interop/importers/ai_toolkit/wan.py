"""ai-toolkit's Wan models: their files, and which of Wan 2.2's experts are trained."""

from __future__ import annotations

from pathlib import Path

from ....base.values import loose_flag, path, positive_integer
from ....families.wan.run_file import TASK_5B
from .. import models
from ..table import Table
from ..translation import Translation

TASKS = {
    "wan21": None,
    "wan21_i2v": "i2v-14B",
    "wan22_14b": "t2v-A14B",
    "wan22_14b_i2v": "i2v-A14B",
    "wan22_5b": TASK_5B,
}
BOUNDARY = 0.875
"""Where ai-toolkit changes experts, for image-to-video too."""


def is_wan_22(task: str | None) -> bool:
    return task == TASK_5B or models.has_experts(task)


def scheduler_shift(t: Translation) -> float:
    return 5.0 if is_wan_22(t.values.get("task")) else 3.0


def _experts(t: Translation, options: Table) -> list[str]:
    experts = [noise for noise in ("low", "high") if options.get(f"train_{noise}_noise", loose_flag, True)]
    t.problems.require(experts, f"{options.labels('train_high_noise train_low_noise')} are both off. Turn one on.")
    return experts


def set_files(t: Translation, model: Table, options: Table, arch: str, named: Path) -> list[str]:
    """Return the experts that are trained. Only A14B has any."""
    label = model.label("name_or_path")
    task = TASKS[arch] or models.wan_task(named.name)
    t.problems.require(
        TASKS[arch] or not is_wan_22(task),
        f"model.arch is {arch}, but {label} names Wan 2.2. Write wan22_14b, wan22_14b_i2v or wan22_5b.",
    )
    models.start_wan(t, label, named.name, task)
    experts = _experts(t, options) if models.has_experts(task) else []
    models.use_repackaged_wan(t, label, named, task, experts)
    if model.get("extras_name_or_path", path, named) != named:
        model.lacks(
            "extras_name_or_path", "the run names the published VAE and encoders, so change those if it has others"
        )
    if task == "i2v-A14B":
        t.differs.append(f"The experts meet at {BOUNDARY}, as in ai-toolkit. Wan's own image-to-video changes at 0.9.")
    return experts


def set_both_experts(t: Translation, options: Table, train: Table, network: Table) -> None:
    t.set(options, "train_high_noise train_low_noise", timestep_boundary=BOUNDARY)
    t.differs.append(
        "ai-toolkit trains a LoRA for each expert, whatever split_multistage_loras says, and the run trains one for "
        "both. For two, import the config once with train_high_noise alone and once with train_low_noise, each with "
        "half the steps and a name of its own."
    )
    network.get("split_multistage_loras", loose_flag)
    every = train.get("switch_boundary_every", positive_integer, 1)
    t.differs.append(
        f"ai-toolkit changes experts in turn (switch_boundary_every = {every}). Here a batch's timestep "
        "chooses its expert."
    )
