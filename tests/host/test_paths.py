"""A shared workflow reads datasets only where its user has allowed."""

import json

import pytest

from ..helpers import draw_pictures
from .server import Flow

pytestmark = pytest.mark.host


def check(host, path, fails=False):
    flow = Flow()
    node = flow.add("AnimaDataset", path=str(path), resolution=64)
    outcome = host.run(flow, fails=fails)
    return outcome.error if fails else outcome.text(node)


@pytest.fixture
def outside(host, name):
    return draw_pictures(host.base / "elsewhere" / name, 2)


def test_paths_under_the_input_folder(host, folder, name):
    for path in (name, folder, f'"{folder}"', f".\\{name}\\", name.upper()):
        assert "3 images" in check(host, path)


def test_unapproved_paths_are_refused_with_the_remedy(host, outside, name):
    (host.base / "input_more").mkdir(exist_ok=True)
    for path in (outside, f"../elsewhere/{name}", host.base / "input_more", host.base / "not there"):
        message = check(host, path, fails=True)
        assert "Settings" in message and "anima_datasets" in message


def test_a_path_inside_a_dataset_file_is_held_to_the_same_rule(host, outside, folder, name):
    file = host.base / "input" / f"{name}.toml"
    file.write_text(f"[[datasets]]\n[[datasets.subsets]]\nimage_dir = {json.dumps(str(outside))}\n")
    assert "outside the folders" in check(host, file.name, fails=True)
    file.write_text(f"[[datasets]]\n[[datasets.subsets]]\nimage_dir = '{name}'\nnum_repeats = 2\n")
    assert "6 per epoch" in check(host, file.name)


def test_approval_in_settings_needs_no_restart_and_can_be_withdrawn(host, outside):
    host.call("/settings", {"AnimaNodes.DatasetFolders": f'{host.base / "other"}; "{outside.parent}"'})
    assert "2 images" in check(host, outside)
    host.call("/settings", {"AnimaNodes.DatasetFolders": ""})
    assert "outside the folders" in check(host, outside, fails=True)


def test_roots_from_extra_model_paths(host, name):
    draw_pictures(host.base / "listed" / name, 2)
    assert "2 images" in check(host, name)


def test_a_link_that_the_user_made_counts(host, outside, name):
    try:
        (host.base / "input" / name).symlink_to(outside, target_is_directory=True)
    except OSError:
        pytest.skip("this account may not make links")
    assert "2 images" in check(host, name)


def test_metadata_and_mask_folders_are_held_to_the_same_rule(host, outside, folder, name):
    for written in (outside / "0.png", f"../../elsewhere/{name}/0.png"):
        (folder / "m.json").write_text(json.dumps({str(written): {"caption": "x"}}))
        assert "outside the folders" in check(host, folder / "m.json", fails=True)
    for key in ("conditioning_data_dir", "metadata_file"):
        (folder / "set.toml").write_text(f"[[datasets]]\n[[datasets.subsets]]\nimage_dir = '.'\n{key} = '{outside}'")
        assert "outside the folders" in check(host, folder / "set.toml", fails=True)
    flow = Flow()
    flow.add("AnimaDataset", path=name, pictures=flow.add("AnimaPictureSettings", mask_folder=str(outside))[0])
    assert "outside the folders" in host.run(flow, fails=True).error
