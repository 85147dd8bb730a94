"""The examples of the README and the guides run as they are printed, and the manual's links lead somewhere."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
pytestmark = pytest.mark.filterwarnings("ignore::reshard.ReshardWarning")


def blocks(page):
    return re.findall(r"^```(console|python)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture(scope="module")
def demo_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    shown = subprocess.run([ROOT / "scripts/demo", folder], capture_output=True, text=True)
    assert shown.returncode == 0, shown.stderr
    assert "gives the logits of the live training job" in shown.stdout
    return folder


@pytest.mark.parametrize("page", ["README.md", "docs/export.md", "docs/python.md", "docs/formats/zarr.md"])
def test_the_examples_run_on_the_demos_files(page, demo_folder, cli, monkeypatch):
    monkeypatch.chdir(demo_folder)
    assert blocks(ROOT / page)
    names = {}
    for language, text in blocks(ROOT / page):
        if language == "python":
            exec(text, names)
        for command in re.findall(r"^\$ reshard (.*)", text, re.MULTILINE):
            outcome = cli(*shlex.split(command))
            assert outcome.status == 0, outcome.err


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
