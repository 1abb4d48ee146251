"""`python -m isolate demo`."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from isolate._diagnosis import reportfile
from isolate._startup.environment import RUN

from .. import CannotRun, lines_without, printable


class Scene(NamedTuple):
    title: str
    cure: str
    #: How the throughput without isolate is measured, since the faulty run cannot finish. Empty if it is not.
    baseline: str
    #: By module, the distribution to install.
    needs: dict[str, str]
    #: The time limit of the run without isolate. A race can end in an endless loop as well as in a crash.
    plain_seconds: float = 120.0
    #: Set if the scene is a script of its own, which the cure's command runs.
    script: str | None = None


_SANDBOX = 'isolate.sandboxed(dataset, on_crash="replace")'
_RUN = ["-m", "isolate", "run", "--on-crash", "replace"]
SCENES = {
    "run": Scene(
        "An unedited training script: one of its 128 samples crashes a DataLoader's worker",
        f"python {' '.join(_RUN)} train.py",
        "",
        {"torch": "torch", "numba": "numba"},
        script="train.py",
    ),
    "fftw": Scene(
        "FFTW: four threads make plans at once",
        'isolate.locked_library(fftw, "fftw")',
        "in one thread",
        {"pyfftw": "pyfftw"},
        plain_seconds=15.0,
    ),
    "open3d": Scene(
        "Open3D: one of 512 scans is missing, under a DataLoader with 2 workers",
        _SANDBOX,
        "with the bad sample left out",
        {"torch": "torch", "open3d": "open3d-cpu"},
    ),
    "numba": Scene(
        "numba: one of 512 samples writes far out of bounds, under a DataLoader with 2 workers",
        _SANDBOX,
        "with the bad sample left out",
        {"torch": "torch", "numba": "numba"},
    ),
}
_PROTECTED_SECONDS = 180.0
#: The Debian packages of the system libraries that wheels count on.
_SYSTEM_PACKAGES = {
    "libGL.": "libgl1",
    "libEGL.": "libegl1",
    "libgomp.": "libgomp1",
    "libX11.": "libx11-6",
    "libusb-": "libusb-1.0-0",
    "libfftw3.": "libfftw3-double3",
}
_INDENT = " " * 19


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", action="append", choices=SCENES, help="run only this scene; may be repeated")
    parser.epilog = "Exit status: 0 if every protected run is right, 1 if one is wrong, 2 if no scene could run."


def run(arguments: argparse.Namespace) -> int:
    names = [name for name in SCENES if name in (arguments.only or SCENES)]
    print("Each fault happens for real, in a child process: first without isolate, and then with it.")
    with tempfile.TemporaryDirectory(prefix="isolate-demo-") as folder:
        # A report leaves out isolate's own frames, so the datasets must run from elsewhere.
        for file in ("scenes.py", "train.py"):
            shutil.copy(Path(__file__).with_name(file), folder)
        results = [_show_scene(number, name, folder) for number, name in enumerate(names, 1)]
    shown = [result for result in results if result is not None]
    if not shown:
        raise CannotRun("no scene could run. Install what is named above.")
    skipped = f" {len(results) - len(shown)} could not run." * (len(shown) < len(results))
    print(f"\n{sum(shown)} of {len(shown)} protected runs {'is' if len(shown) == 1 else 'are'} right.{skipped}")
    return 0 if all(shown) else 1


def _show_scene(number: int, name: str, folder: str) -> bool | None:
    """Whether the protected run was right. None if it could not run."""
    scene = SCENES[name]
    print(f"\n{number}. {scene.title}", flush=True)
    if missing := [package for module, package in scene.needs.items() if not importlib.util.find_spec(module)]:
        _print_row("skipped", f"it needs: pip install {' '.join(missing)}")
        return None
    plain = _run_scene(folder, [scene.script] if scene.script else ["scenes.py", name, "plain"], scene.plain_seconds)
    if reason := plain.get("missing"):
        advice = [f"On Debian or Ubuntu: apt install {one}" for file, one in _SYSTEM_PACKAGES.items() if file in reason]
        _print_row("skipped", reason, *advice)
        return None
    _print_row("without isolate", plain.get("wrong") or "the fault did not strike this time")
    _print_row("with isolate", scene.cure)
    if scene.script:
        protected = _run_scene(folder, [*_RUN, "--report-dir", name, scene.script], _PROTECTED_SECONDS)
        protected["reports"] = [str(reportfile.load(path)) for path in Path(folder, name).glob("*.json")]
    else:
        protected = _run_scene(folder, ["scenes.py", name, "protected"], _PROTECTED_SECONDS)
    for report in protected.get("reports", ()):
        _print_row("", *lines_without(report, "reproduce"))  # The report's file is deleted with the demo's folder.
    is_right = "right" in protected and "wrong" not in protected
    problem = protected.get("wrong") or protected.get("missing")
    _print_row("result", protected["right"] if is_right else f"WRONG: {problem}")
    if is_right and scene.baseline:
        rates = f"{protected['rate']:,.0f} samples/s, against {protected['plain_rate']:,.0f}"
        _print_row("throughput", f"{rates} without isolate, {scene.baseline}")
    return is_right


def _print_row(heading: str, *lines: str) -> None:
    for position, line in enumerate(lines):
        print(_INDENT if position else f"   {heading}".ljust(len(_INDENT)), printable(line), flush=True)


def _run_scene(folder: str, words: list[str], seconds: float) -> dict[str, Any]:
    """Merges the JSON lines that the scene prints. If its process ended badly, the key "wrong" says how."""
    paths = [os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    variables = {key: value for key, value in os.environ.items() if key not in ("ISOLATE", RUN)}
    variables["PYTHONPATH"] = os.pathsep.join(paths)
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        child = subprocess.Popen(
            [sys.executable, *words],
            cwd=folder,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            status: int | None = child.wait(seconds)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            with contextlib.suppress(ProcessLookupError):  # The scene may have left workers behind.
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
        output.seek(0)
        lines = [line for line in output.read().splitlines() if line.strip()]
    facts: dict[str, Any] = {}
    for line in lines:
        with contextlib.suppress(ValueError):
            facts |= json.loads(line) if line.startswith("{") else {}
    last_line = "".join(f": {line}" for line in lines[-1:] if not line.startswith("{"))
    if status is None:
        facts.setdefault("wrong", f"it hangs, and was ended after {seconds:.0f} s")
    elif status < 0:
        facts.setdefault("wrong", f"the process dies of {signal.Signals(-status).name}{last_line}")
    elif status or not facts.keys() & {"right", "missing"}:
        facts.setdefault("wrong", f"the process exits with status {status}{last_line}")
    return facts
