"""The Python environment under examination, which need not be ours and need not have isolate."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import isolate

from .. import CannotRun

_PACKAGE = Path(isolate.__file__).parent
_COMPILED = ("_helper", "_speedups")
_PURE_PYTHON_DEPENDENCIES = ("cloudpickle", "threadpoolctl")
_MARK = "isolate-survey "
# Even a Python that is too old runs this far enough to report its version.
# It imports none of the packages that it asks about.
_SURVEY = f"""
import json, sys
facts = dict(version=list(sys.version_info[:3]), prefix=sys.prefix)
if sys.version_info >= (3, 10):
    import importlib.metadata, importlib.util, sysconfig
    facts["suffix"] = sysconfig.get_config_var("EXT_SUFFIX")
    facts["has"] = [name for name in sys.argv[1:] if importlib.util.find_spec(name)]
    facts["packages"] = [
        (metadata.get("Name"), metadata.get("Version"))
        for metadata in (found.metadata for found in importlib.metadata.distributions()) if metadata
    ]
print("\\n" + {_MARK!r} + json.dumps(facts))
"""


@dataclass(frozen=True)
class Environment:
    label: str
    python: str
    variables: dict[str, str]
    #: Versions by name: Python itself, every distribution, and conda's other packages.
    packages: dict[str, str]
    #: Which of numpy, torch and isolate's own dependencies can be imported there.
    has: frozenset[str]
    #: Why the sandbox cannot run there, if it cannot.
    no_sandbox: str | None


@contextlib.contextmanager
def environments(names: Sequence[str]) -> Iterator[list[Environment]]:
    """The environments that `--python` named, or else this one."""
    if sys.platform != "linux":
        raise CannotRun("this command needs Linux")
    pythons = [_interpreter(name) for name in names] or [sys.executable]
    with tempfile.TemporaryDirectory(prefix="isolate-lent-") as folder:
        yield [
            _prepare(python, label, Path(folder, str(number), "site-packages"))
            for number, (python, label) in enumerate(zip(pythons, _labels(pythons), strict=True))
        ]


def differences(compared: Sequence[Environment]) -> dict[str, list[str | None]]:
    """Each package whose version is not the same everywhere, with None where it is missing."""
    names = sorted({name for environment in compared for name in environment.packages})
    versions = {name: [environment.packages.get(name) for environment in compared] for name in names}
    return {name: found for name, found in versions.items() if len(set(found)) > 1}


def canonical(name: str) -> str:
    return name.lower().replace("_", "-").replace(".", "-")


def _interpreter(name: str) -> str:
    found = shutil.which(os.path.join(name, "bin", "python") if os.path.isdir(name) else name)
    if not found:
        raise CannotRun(
            f"--python {name}: no such interpreter. Give its path, or the folder of a venv or conda environment."
        )
    return os.path.abspath(found)  # Not its real path: a venv's interpreter is a link to another's.


def _labels(pythons: list[str]) -> list[str]:
    for labels in ([Path(python).parent.parent.name for python in pythons], pythons):
        if len(set(labels)) == len(labels) and all(labels):
            return labels
    return [f"{python} ({number})" for number, python in enumerate(pythons, 1)]


def _prepare(python: str, label: str, links: Path) -> Environment:
    variables = dict(os.environ, PYTHONUNBUFFERED="1")
    if python != sys.executable:
        variables.pop("PYTHONHOME", None)
        variables["PATH"] = os.pathsep.join([os.path.dirname(python), variables.get("PATH", os.defpath)])
    facts = _survey(python, variables)
    version = ".".join(map(str, facts["version"]))
    if "has" not in facts:
        raise CannotRun(f"{python} is Python {version}, and isolate needs 3.10 or later")
    packages = _conda_packages(facts["prefix"])
    # Reversed, since the first distribution on the path is the one that gets imported.
    packages |= {canonical(name): number for name, number in reversed(facts["packages"]) if name and number}
    packages["python"] = version

    # The environment's path gets links only to what it lacks: our whole site-packages would hide its own versions.
    links.mkdir(parents=True)
    same_abi = facts["suffix"] == sysconfig.get_config_var("EXT_SUFFIX")
    _link_isolate(links, [] if same_abi else _own_compiled_modules(python, variables, packages))
    for name in (*_PURE_PYTHON_DEPENDENCIES, "_cffi_backend") if same_abi else _PURE_PYTHON_DEPENDENCIES:
        if name not in facts["has"] and (spec := importlib.util.find_spec(name)) and spec.origin:
            source = Path(spec.origin).parent if spec.submodule_search_locations else Path(spec.origin)
            (links / source.name).symlink_to(source)
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(links), variables.get("PYTHONPATH")]))

    no_sandbox = None
    if not all((links / "isolate" / (name + facts["suffix"])).exists() for name in _COMPILED):
        no_sandbox = f"the C helper is not built for Python {version}. Install this version of isolate with {python}."
    return Environment(label, python, variables, packages, frozenset(facts["has"]), no_sandbox)


def _survey(python: str, variables: dict[str, str]) -> dict[str, Any]:
    command = [python, "-c", _SURVEY, "numpy", "torch", "_cffi_backend", *_PURE_PYTHON_DEPENDENCIES]
    answer = _output_of(command, variables)
    for line in answer.splitlines():
        if line.startswith(_MARK):
            facts: dict[str, Any] = json.loads(line.removeprefix(_MARK))
            return facts
    said = f": {answer.strip().splitlines()[-1]}" if answer.strip() else ""
    raise CannotRun(f"{python} does not run as a Python interpreter{said}")


def _output_of(command: list[str], variables: dict[str, str]) -> str:
    try:
        answer = subprocess.run(
            command,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=120,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        reason = error.strerror if isinstance(error, OSError) else "it gave no answer in 120 s"
        raise CannotRun(f"{command[0]} cannot be run: {reason}") from None
    return answer.stdout.decode(errors="replace")


def _own_compiled_modules(python: str, variables: dict[str, str], packages: dict[str, str]) -> list[Path]:
    """The compiled files of the environment's own isolate, if that is of our version."""
    from importlib import metadata

    with contextlib.suppress(metadata.PackageNotFoundError):
        if packages.get("isolate-native") == metadata.version("isolate-native"):
            code = "; ".join(f"from isolate import {name}; print({name}.__file__)" for name in _COMPILED)
            answer = _output_of([python, "-I", "-c", code], variables)
            return [Path(line) for line in answer.splitlines() if os.path.isfile(line)]
    return []


def _link_isolate(links: Path, compiled: list[Path]) -> None:
    if not compiled:
        (links / "isolate").symlink_to(_PACKAGE)
        return
    (links / "isolate").mkdir()
    for name, source in {path.name: path for path in [*_PACKAGE.iterdir(), *compiled]}.items():
        (links / "isolate" / name).symlink_to(source)


def _conda_packages(prefix: str) -> dict[str, str]:
    """conda also installs what pip does not know of, such as libgomp and MKL."""
    records = (path.stem.rsplit("-", 2) for path in Path(prefix, "conda-meta").glob("*.json"))
    return {canonical(record[0]): record[1] for record in records if len(record) == 3}
