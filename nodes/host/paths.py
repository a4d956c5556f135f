"""Where nodes may read and write.

Workflows get shared, so a dataset must lie under the input folder or under a root that the user approved
outside any workflow. Paths are judged as text, before anything touches them: on Windows, merely looking at
a network share sends it the user's credentials. That also lets a link that the user put inside a root count.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import folder_paths

from ...anima_core import AnimaError
from ...anima_core.base.errors import require
from ...anima_core.base.messages import say
from ...anima_core.base.paths import as_on_disk
from ...anima_core.base.values import clean_path
from ...anima_core.data.sources.outputs import GIVEN_FOLDER
from ...anima_core.methods.contract import known_methods

SETTING = "AnimaNodes.DatasetFolders"
PATHS_KEY = "anima_datasets"
EDITING_SETTING, EDITING_KEY = "AnimaNodes.EditableFolders", "anima_editable_datasets"

MODEL_PATCHES = "model_patches"
TRAINED_KINDS = tuple(dict.fromkeys(method.folder for method in known_methods()))
"""The folders in `output` that runs save to."""


def model_names(kind: str) -> list[str]:
    return folder_paths.get_filename_list(kind)


def model_path(kind: str, name: str) -> Path:
    path = folder_paths.get_full_path(kind, name)
    if path is None:
        raise AnimaError(
            say(
                "{name} is not in ComfyUI's models/{kind} folder. Put it there, and press R to list it.",
                name=name,
                kind=kind,
            )
        )
    return Path(path)


def model_copies(kind: str, name: str) -> list[Path]:
    """A listed name in each folder that has it. Loaders take the first."""
    return [path for root in folder_paths.get_folder_paths(kind) if (path := Path(root) / name).is_file()]


def list_trained_patches() -> None:
    """Let the stock model patch loader list our results, as the other loaders do by themselves."""
    folder_paths.add_model_folder_path(MODEL_PATCHES, str(output_folder(MODEL_PATCHES)))


def output_folder(kind: str) -> Path:
    """The stock loaders list `output/loras` and `output/diffusion_models`."""
    return Path(folder_paths.get_output_directory()) / kind


def cache_folder() -> Path:
    return Path(folder_paths.get_system_user_directory("anima")) / "cache"


def demo_folder() -> Path:
    return cache_folder().with_name("demo")


def input_folder() -> Path:
    return Path(os.path.abspath(folder_paths.get_input_directory()))


def view_of(path: Path) -> dict[str, str]:
    """How the host's pages name a file in the output folder."""
    inside = path.relative_to(folder_paths.get_output_directory())
    return {"filename": inside.name, "subfolder": inside.parent.as_posix(), "type": "output"}


def tokenizer_folders() -> dict[str, Path]:
    folder = Path(folder_paths.__file__).parent / "comfy" / "text_encoders"
    return {"qwen3": folder / "qwen25_tokenizer", "t5": folder / "t5_tokenizer"}


def _listed_roots(key: str, setting: str) -> list[Path]:
    roots = [input_folder()]
    with suppress(KeyError):
        roots += map(Path, folder_paths.get_folder_paths(key))
    for file in sorted(Path(folder_paths.get_user_directory()).glob("*/comfy.settings.json")):
        with suppress(OSError, ValueError, AttributeError, AnimaError):
            entries = json.loads(file.read_bytes()).get(setting, "").split(";")
            roots += [path for path in map(clean_path, filter(str.strip, entries)) if path.is_absolute()]
    return [Path(os.path.abspath(root)) for root in roots]


def _roots() -> list[Path]:
    editing = _listed_roots(EDITING_KEY, EDITING_SETTING)
    own = [Path(os.path.abspath(folder)) for folder in (demo_folder(), cache_folder() / GIVEN_FOLDER)]
    return [*_listed_roots(PATHS_KEY, SETTING), *editing[1:], *own]


def editing_check() -> Callable[[Path], None]:
    """Make the check for a file that is to be changed. Unlike for reading, a link that leads out does not count."""
    roots = [os.path.realpath(root) for root in _listed_roots(EDITING_KEY, EDITING_SETTING)]

    def check(path: Path) -> None:
        real = Path(os.path.realpath(path if os.path.isdir(path) else path.parent))
        require(
            any(real.is_relative_to(root) for root in roots),
            say(
                "{real} is not approved for editing. Add it under Settings > Anima Nodes > Editable dataset "
                "folders, or as {editing_key} in extra_model_paths.yaml. Or move it into ComfyUI's input "
                "folder.",
                real=real,
                editing_key=EDITING_KEY,
            ),
        )

    return check


def approved(path: Path, named_in: Path | None = None) -> Path:
    """Make a dataset's path absolute, or refuse it.

    A relative path starts beside the file that names it, or else in the first root that has it. It may also name
    the input folder itself, as `input/photos` and `ComfyUI/input/photos` do.
    """
    roots = _roots()
    starts = [named_in.parent, *roots] if named_in else roots
    candidates = [Path(os.path.abspath(start / path)) for start in starts]
    if inside := re.fullmatch(r"(?:comfyui/)?input/(.+)", path.as_posix(), re.IGNORECASE):
        named = Path(os.path.abspath(roots[0] / inside[1]))
        candidates.insert(len(candidates) if os.path.isdir(roots[0] / path.parts[0]) or named_in else 0, named)
    allowed = [(candidate, root) for candidate in candidates for root in roots if candidate.is_relative_to(root)]
    if not allowed:
        raise AnimaError(
            say(
                "{path} is outside the folders that workflows may read. Approve it by its full path under "
                "Settings > Anima Nodes > Dataset folders, or as {paths_key} in extra_model_paths.yaml. Or "
                "move it into ComfyUI's input folder. If ComfyUI runs on another machine, drop the folder on "
                "the dataset node.",
                path=path,
                paths_key=PATHS_KEY,
            )
        )
    spellings = (*(candidate for candidate, _ in allowed), *(as_on_disk(*pair) for pair in allowed))
    return next(filter(os.path.exists, spellings), spellings[0])
