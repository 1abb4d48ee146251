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

from .. import CannotRun, printable


class Scene(NamedTuple):
    title: str
    cure: str
    #: What the run without isolate is timed on, since it cannot finish the real thing.
    baseline: str
    #: By module, the distribution to install.
    needs: dict[str, str]
    #: A race can also end in an endless loop.
    plain_seconds: float = 120.0


_SANDBOX = 'isolate.sandboxed(dataset, on_crash="replace")'
SCENES = {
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
        shutil.copy(Path(__file__).with_name("scenes.py"), folder)
        results = [_show(number, name, folder) for number, name in enumerate(names, 1)]
    shown = [result for result in results if result is not None]
    if not shown:
        raise CannotRun("no scene could run. Install what is named above.")
    skipped = f" {len(results) - len(shown)} could not run." * (len(shown) < len(results))
    print(f"\n{sum(shown)} of {len(shown)} protected runs {'is' if len(shown) == 1 else 'are'} right.{skipped}")
    return 0 if all(shown) else 1


def _show(number: int, name: str, folder: str) -> bool | None:
    """Whether the protected run was right. None if it could not run."""
    scene = SCENES[name]
    print(f"\n{number}. {scene.title}", flush=True)
    if missing := [package for module, package in scene.needs.items() if not importlib.util.find_spec(module)]:
        _row("skipped", f"it needs: pip install {' '.join(missing)}")
        return None
    plain = _play(folder, name, "plain", scene.plain_seconds)
    if reason := plain.get("missing"):
        advice = [f"On Debian or Ubuntu: apt install {one}" for file, one in _SYSTEM_PACKAGES.items() if file in reason]
        _row("skipped", reason, *advice)
        return None
    _row("without isolate", plain.get("wrong") or "the fault did not strike this time")
    _row("with isolate", scene.cure)
    protected = _play(folder, name, "protected", _PROTECTED_SECONDS)
    for report in protected.get("reports", ()):
        # The report's file goes with the demo's folder.
        _row("", *(line for line in report.split("\n") if not line.startswith("  reproduce")))
    is_right = "right" in protected and "wrong" not in protected
    _row("result", protected["right"] if is_right else f"WRONG: {protected.get('wrong') or protected.get('missing')}")
    if is_right:
        rates = f"{protected['rate']:,.0f} samples/s, against {protected['plain_rate']:,.0f}"
        _row("throughput", f"{rates} without isolate, {scene.baseline}")
    return is_right


def _row(heading: str, *lines: str) -> None:
    for place, line in enumerate(lines):
        print(_INDENT if place else f"   {heading}".ljust(len(_INDENT)), printable(line), flush=True)


def _play(folder: str, name: str, way: str, seconds: float) -> dict[str, Any]:
    """All the facts that the scene has told. If it ended badly, "wrong" says how."""
    paths = [os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    variables = {key: value for key, value in os.environ.items() if key != "ISOLATE"}
    variables["PYTHONPATH"] = os.pathsep.join(paths)
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        child = subprocess.Popen(
            [sys.executable, "scenes.py", name, way],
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
            with contextlib.suppress(ProcessLookupError):  # It may have left workers behind.
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
        output.seek(0)
        lines = [line for line in output.read().splitlines() if line.strip()]
    facts: dict[str, Any] = {}
    for line in lines:
        with contextlib.suppress(ValueError):
            facts |= json.loads(line) if line.startswith("{") else {}
    last_words = "".join(f": {line}" for line in lines[-1:] if not line.startswith("{"))
    if status is None:
        facts.setdefault("wrong", f"it hangs, and was ended after {seconds:.0f} s")
    elif status < 0:
        facts.setdefault("wrong", f"the process dies of {signal.Signals(-status).name}{last_words}")
    elif status or not facts.keys() & {"right", "missing"}:
        facts.setdefault("wrong", f"the process exits with status {status}{last_words}")
    return facts
