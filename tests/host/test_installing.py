"""What installing the pack does to a ComfyUI."""

import json
import subprocess
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tools.workflows.schema import read_record

from ..helpers import HOST_DIR, ROOT
from .server import host_python

pytestmark = pytest.mark.host


@pytest.fixture(scope="module")
def loading(host):
    command = [host_python(), Path(__file__).with_name("loading.py"), host.base / "custom_nodes/anima-nodes", host.base]
    done = subprocess.run(command, cwd=HOST_DIR, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_it_loads_in_silence_and_imports_no_library_that_the_host_has_not(loading):
    first = loading["first"]
    print(f"{first['seconds']:.2f} s")
    assert first["loaded"] and first["nodes"] == sorted(read_record()) and not first["lines"]
    assert {name for name in first["packages"] if "anima-nodes" not in name} <= {"comfy_config", "tomli", "tabulate"}


def test_the_host_has_every_requirement_but_chardet_already(loading):
    for line in (ROOT / "requirements.txt").read_text().splitlines()[1:]:
        if not (wanted := Requirement(line)).marker and wanted.name != "chardet":
            assert loading["versions"][wanted.name.lower().replace("_", "-")] in wanted.specifier


def test_the_host_has_every_internal_that_the_nodes_use(loading):
    assert loading["faults"] == []


def test_a_host_that_lacks_something_essential_gets_one_line(host, loading):
    (line,) = loading["needing_more"]["lines"]
    assert f"ComfyUI {host.version}, where comfy.model_base.SomethingNewer is missing" in line
    assert not loading["needing_more"]["nodes"]
