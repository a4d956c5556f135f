"""The manual's examples run, its links lead somewhere, and its generated tables are current."""

import re
import runpy

import pytest

from tools.workflows.manual import manual_pages

from .helpers import ROOT


def test_the_python_examples_run(tmp_path, monkeypatch):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(encoding="utf-8"), re.DOTALL)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples.py").write_text("\n".join(blocks))
    names = runpy.run_path("examples.py")
    assert (tmp_path / "toadstool.png").exists() and 25 < len(names["extended"].losses) < 1000


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))], ids=lambda page: page.name)
def test_its_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_generated_tables_are_current():
    stale = [page.name for page, text in manual_pages().items() if page.read_text(encoding="utf-8") != text]
    assert not stale, "Run python -m tools.workflows.manual"
