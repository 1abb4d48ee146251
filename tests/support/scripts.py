"""Runs scripts and commands in new interpreters, which can import isolate and the modules of this folder."""

import contextlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil
from processes import members

import isolate

SUPPORT = Path(__file__).parent
FORMATS = SUPPORT.parent / "formats"
ROOT = SUPPORT.parents[1]


def variables(*folders, **changes):
    """The environment variables of a new interpreter, with `folders` on its path. A change to None removes one."""
    path = os.pathsep.join(map(str, [SUPPORT, Path(isolate.__file__).parents[1], *folders]))
    # OpenMP's threads spin while they wait, which on a busy machine slows Open3D a hundredfold.
    merged = {**os.environ, "OMP_WAIT_POLICY": "passive", "PYTHONPATH": path, **changes}
    # Some programs behave differently if they see that they are under pytest.
    return {name: str(value) for name, value in merged.items() if value is not None and not name.startswith("PYTEST")}


@contextlib.contextmanager
def start_python(folder, *words, before=(), **options):
    """A running interpreter, in a session of its own. Whatever is left of the session at the end is killed."""
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    options = {"cwd": folder, "env": variables(), **pipes, **options}
    with subprocess.Popen([*before, sys.executable, *map(str, words)], start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            for member in members(process):
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()


def run_python(folder, *words, status=None, **options):
    """Runs an interpreter to its end, which must come with the exit status `status` if that is given."""
    with start_python(folder, *words, text=True, **options) as process:
        output, errors = process.communicate()
    assert status in (None, process.returncode), output + errors
    return subprocess.CompletedProcess(process.args, process.returncode, output, errors)


def run_code(code, *words, status=0, **options):
    return run_python(None, "-c", textwrap.dedent(code), *words, status=status, **options)


def run_script(folder, *parts, words=(), status=0, **options):
    """Writes the parts to train.py in `folder`, and runs that."""
    (folder / "train.py").write_text("\n".join(map(textwrap.dedent, parts)))
    return run_python(folder, "train.py", *words, status=status, **options)


def run_command(folder, *words, **options):
    return run_python(folder, "-m", "isolate", *words, **options)
