"""It installs from a wheel that is built from the sdist, and from a git URL, and runs with only its requirements."""

import importlib.metadata
import os
import shutil
import subprocess
import sys

import pytest
from scripts import ROOT

USE = """
import importlib.util, os, pathlib, numpy, isolate
assert importlib.util.find_spec("torch") is None
assert pathlib.Path(isolate.__file__).with_name("py.typed").exists()
assert isolate.__file__.startswith(os.environ["PYTHONPATH"])
assert isolate.sandboxed(numpy.ones)(100_000).sum() == 100_000
try:
    isolate.sandboxed(lambda: os.abort())()
except isolate.CrashError as error:
    print(error.failure.signal, error.failure.confirmed)
"""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=170, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path):
    """A clean copy, so that nothing which was built in the checkout can help."""
    pytest.importorskip("build")
    copy = tmp_path / "source"
    copy.mkdir()
    for name in ("src", "native"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("*.so", "__pycache__", "*.egg-info"))
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md"):
        shutil.copy(ROOT / name, copy)
    return copy


def install_and_use(what, tmp_path):
    site = tmp_path / "site"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", site, what)
    for requirement in ("numpy", "cffi", "cloudpickle"):
        distribution = importlib.metadata.distribution(requirement)
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            (site / top).symlink_to(distribution.locate_file(top))
    # -S leaves out this environment's other packages.
    said = run(sys.executable, "-S", "-c", USE, cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(site)})
    assert said.split() == ["SIGABRT", "fresh"]
    # The console script, and the start-up hook, which lies in a folder that is no package.
    (tmp_path / "crash.py").write_text("import os; os.abort()")
    command = [site / "bin" / "isolate", "run", "crash.py"]
    variables = {**os.environ, "PYTHONPATH": str(site)}
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=60)
    assert "isolate: crash.py crashed outside any sandbox" in done.stderr


def test_a_wheel_from_the_sdist(source, tmp_path):
    run(sys.executable, "-m", "build", "--no-isolation", "--skip-dependency-check", source)
    (wheel,) = source.glob("dist/*.whl")
    install_and_use(wheel, tmp_path)


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_git_url(source, tmp_path):
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for words in (["init"], ["add", "."], ["commit", "-m", "All of it"]):
        run(*git, *words)
    install_and_use(f"git+{source.as_uri()}", tmp_path)
