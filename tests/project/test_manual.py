"""The manual's examples run, and its links lead somewhere."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from scripts import run_command

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
#: For each page with examples: what they need, and what must hold once they have run.
EXAMPLES = {
    "README.md": ([], "sum(map(len, loader)) == 40"),
    "start.md": ([], "sum(map(len, loader)) == 40 and [one.index for one in isolate.failures()] == [BAD]"),
    "choosing.md": (
        [],
        "train[BAD][0] != BAD and SafeScans(root)[1][0] == 1 and sum(map(len, loader)) == 40 and transform(-1) == 1",
    ),
    "failures.md": ([], "train[BAD][0] != BAD and not isolate.failures()"),
    "frameworks.md": ([], "sum(map(len, loader)) == 40 and [one.index for one in isolate.failures()] == [BAD]"),
    "lock-module.md": (["netCDF4"], "'netCDF4' in sys.modules"),
    "loaders.md": ([], "sum(map(len, loader)) == 40 and sum(len(one.input) for one in batcher) == 39"),
    "resume.md": ([], "loader.stats()['samples'] == 80 and loader.stats()['bad_samples'] == 1"),
    "reference.md": (["pyfftw"], "spectrum[0] == 8 and codec.codec_version() == 7"),
    "limits.md": (["open3d"], "Scans()[0] is None and 'open3d' not in sys.modules"),
}


def run(*command, cwd):
    path = os.pathsep.join(filter(None, [str(ROOT / "tests" / "support"), os.environ.get("PYTHONPATH")]))
    variables = {**os.environ, "PYTHONPATH": path, "LD_LIBRARY_PATH": str(cwd)}
    done = subprocess.run(
        [sys.executable, *command], cwd=cwd, env=variables, capture_output=True, text=True, timeout=170
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_the_examples_of_a_page_run(page, tmp_path):
    needs, check = EXAMPLES[page.name]
    for module in ["torch", *needs]:
        if not importlib.util.find_spec(module):
            pytest.skip(f"needs {module}")
    run("-m", "manual_setting", page, check, cwd=tmp_path)


@pytest.mark.skipif(not importlib.util.find_spec("open3d"), reason="needs open3d")
def test_the_report_in_the_manual_is_what_its_example_prints(tmp_path):
    script = ROOT / "examples" / "scans.py"
    said = run_command(tmp_path, "run", script, status=1).stderr
    for page in ("README.md", "docs/failures.md"):
        shown = re.search(r"```\n(isolate\.CrashError.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]
        for start in ("isolate.CrashError: Scans[57] crashed in open3d", "  your code", "  confirmed", "  carry on"):
            (line,) = (line for line in shown.splitlines() if line.startswith(start))
            assert (start if "Crash" in start else line) in said
    assert run_command(tmp_path, "run", "--on-crash=replace", script, status=0).stdout.endswith("100 samples\n")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`(?!\])", "", page.read_text(), flags=re.DOTALL)
    for link in re.findall(r"\]\(([^)]+)\)", prose):
        name, _, heading = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if heading:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings], link


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"docs/([\w-]+\.md)", (ROOT / "README.md").read_text()))
    assert listed == {page.name for page in PAGES[1:]}
