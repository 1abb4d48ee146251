"""Starts a sandbox in a new interpreter."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import multiprocessing
import os
import pickle
import signal
import site
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from isolate import _locked_modules
from isolate._diagnosis import procfs
from isolate._diagnosis.blackbox import BlackBox
from isolate._errors import SandboxError
from isolate._files import is_nameless_file, nameless_file
from isolate._process import existing_files
from isolate._process.forking import JOB_SIGNALS
from isolate._process.protocol import UNSAFE_IMPORT, Handler, Launch
from isolate._process.script import Script, import_script
from isolate._process.server import Ends, Server, survived_signals
from isolate._startup import command
from isolate._transport.codec import Side

# Neither this folder nor the working one may be on sys.path, where a file could hide a standard module.
_BOOT = (
    "import sys; sys.path[:] = filter(None, sys.path); import runpy; runpy.run_path(sys.argv.pop(), None, '__main__')"
)


class _Plan(NamedTuple):
    ends: Ends
    box: int
    launch: Launch
    survived: list[int]
    path: list[str]
    argv: list[str]
    #: Without it, a multiprocessing.Manager would turn the sandbox away.
    authkey: bytes
    script: Script
    #: The numbers of the caller's descriptors.
    taken: list[int]
    make_handler: Callable[[], Handler]
    #: The files that the caller writes to, if importing the script must not destroy any file.
    protected: dict[existing_files.Identity, str] | None
    #: For the reports that a worker writes.
    command: dict[str, Any]
    locked_modules: dict[str, tuple[str, ...] | None]


def spawn(
    launch: Launch, script: Script, ends: Ends, box: BlackBox, make_handler: Callable[[], Handler], protects: bool
) -> int:
    python = launch.python or sys.executable
    path = [entry or os.getcwd() for entry in sys.path if isinstance(entry, str)]
    if launch.python:
        path = [entry for entry in path if not _belongs_to_environment(entry)]
    variables = {name: value for name, value in {**os.environ, **dict(launch.env)}.items() if value is not None}
    flags = [] if launch.python else subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    authkey = bytes(multiprocessing.current_process().authkey)
    names = procfs.descriptor_names("self")
    taken = [number for number, name in names.items() if not is_nameless_file(name)]
    protected = dict.fromkeys(existing_files.written_files().values(), "the caller") if protects else None
    plan = _Plan(
        ends=ends,
        box=box.fd,
        launch=launch,
        survived=survived_signals(),
        path=path,
        argv=sys.argv,
        authkey=authkey,
        script=script,
        taken=taken,
        make_handler=make_handler,
        protected=protected,
        command=command.this_command(),
        locked_modules=_locked_modules.requests.copy(),
    )
    # The plan goes in a file: a command line is short, and other users can read it.
    with open(nameless_file("plan"), "w+b") as file:
        pickle.dump(plan, file)
        file.seek(0)
        facts = {
            "version": "{}.{}{}".format(*sys.version_info[:2], sys.abiflags),
            "folders": {name: _folder_of(name) for name in ("isolate", "cloudpickle", "_cffi_backend")},
            "plan": file.fileno(),
        }
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, JOB_SIGNALS)  # until the sandbox has said how to treat them
        try:
            child = subprocess.Popen(
                [python, *flags, "-c", _BOOT, json.dumps(facts), str(Path(__file__).with_name("boot.py"))],
                stdout=ends.stdout,
                stderr=ends.stderr,
                pass_fds=(*ends, box.fd, file.fileno()),
                env=variables,
            )
        except OSError as error:
            raise SandboxError(f"{python} cannot serve as a sandbox: {error.strerror}") from error
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    child.returncode = 0  # We reap it ourselves.
    return child.pid


def serve_fresh(plan_descriptor: int) -> None:
    with open(plan_descriptor, "rb") as file:
        plan: _Plan = pickle.load(file)
    _reserve(plan.taken)
    for descriptor in plan.ends:
        os.set_inheritable(descriptor, False)
    side = Side(is_caller=False, forked=False, main_names=plan.script.names)
    server = Server(plan.ends, BlackBox(plan.box), side, plan.launch, plan.survived)
    sys.path[:] = [*plan.path, *(entry for entry in sys.path if entry not in plan.path)]
    sys.argv[:] = plan.argv
    command.inherited = plan.command
    multiprocessing.current_process().authkey = plan.authkey
    for name, exempt in plan.locked_modules.items():
        _locked_modules.lock_when_imported(name, exempt)
    inherited = dict(os.environ)
    with existing_files.protecting(
        plan.protected or {}, None if plan.protected is None else existing_files.now()
    ) as refused:
        try:
            import_script(plan.script)
        finally:
            if refused:
                os._exit(UNSAFE_IMPORT)
    os.environ.update(inherited)  # The caller may have changed what the top of its script sets.
    server.serve(plan.make_handler())


def _reserve(numbers: list[int]) -> None:
    """A descriptor that comes as a plain integer must fail here, and not read whatever has got its number."""
    free = set(numbers) - procfs.descriptor_names("self").keys()
    with contextlib.suppress(OSError):
        unusable = os.open(os.devnull, os.O_PATH)
        for number in free - {unusable}:
            os.dup2(unusable, number, inheritable=False)


def _folder_of(name: str) -> str:
    module = sys.modules.get(name)
    spec = module.__spec__ if module else importlib.util.find_spec(name)
    assert spec and spec.origin
    return str(Path(spec.origin).parents[1 if spec.submodule_search_locations else 0])


def _belongs_to_environment(entry: str) -> bool:
    homes = [*site.getsitepackages(), site.getusersitepackages(), os.path.dirname(os.__file__)]
    return entry.endswith(f"python{sys.version_info[0]}{sys.version_info[1]}.zip") or any(
        Path(entry).is_relative_to(home) for home in homes
    )
