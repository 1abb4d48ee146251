"""Starts a report's script again, and waits for the verdict of the process that comes upon the dataset."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from isolate._diagnosis.failure import Failure
from isolate._diagnosis.text import signal_name
from isolate._standard import shlex
from isolate._startup.environment import RERUN, users_path, with_hook

from .. import CannotRun
from .trials import say
from .verdict import Verdict

#: What torchrun would give a job of one rank. Port 0 is any free port.
_ONLY_RANK = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
_ONLY_RANK |= dict.fromkeys(["RANK", "LOCAL_RANK", "GROUP_RANK"], "0")


def why_no_rerun(failure: Failure) -> str | None:
    match failure.recipe.get("command"):
        case _ if failure.recipe.get("factory"):
            return "the report is from a scan"
        case {"words": [_, *_] as words, "cwd": str(folder), "options": dict() | None} if all(
            isinstance(word, str) and "\0" not in word for word in words
        ):
            return None if os.path.isdir(folder) else f"the folder {folder} is gone"
        case {"missing": str(reason)}:
            return reason
    return "the report does not hold the script's command"


def rerun(failure: Failure, variables: dict[str, str], folder: str, timeout: float | None, inline: bool) -> Verdict:
    """With `inline` this process becomes the script, so that a debugger follows. `folder` is for scratch files."""
    recorded = failure.recipe["command"]
    command = [sys.executable, *recorded["words"]]
    path = dict.fromkeys([*map(str, failure.recipe.get("path", ())), *users_path(variables)])
    variables = {**variables, "PYTHONPATH": os.pathsep.join(path), "ISOLATE": "off" if inline else ""}
    variables = with_hook(variables | (_ONLY_RANK if recorded.get("torchrun") else {}), recorded["options"])
    say(f"Starting the script again in {recorded['cwd']}{', as the only rank' * bool(recorded.get('torchrun'))}:")
    say(f"  {shlex.join(command)}")
    say("It runs for real until it begins to load the dataset or shows a sign of training, and is then ended.")
    request = {"report": failure.report, "timeout": timeout, "inline": inline, "folder": folder, "process": os.getpid()}
    variables[RERUN] = json.dumps(request)
    if inline:
        os.chdir(recorded["cwd"])
        os.execve(sys.executable, command, variables)
    answer = Path(folder, "verdict")
    status = _run_until(answer, command, recorded["cwd"], variables)
    if not answer.exists():
        ending = f"with status {status}" if status >= 0 else f"of {signal_name(-status)}"
        why = lost.read_text() if (lost := Path(folder, "lost")).exists() else ""
        raise CannotRun(
            f"the script ended {ending} before it loaded the report's dataset.{why} Name a factory instead."
        )
    verdict = Verdict(*json.loads(answer.read_text()))
    if verdict.status == 2:
        raise CannotRun("\n".join(verdict.lines))
    return verdict


def _run_until(answer: Path, command: list[str], folder: str, variables: dict[str, str]) -> int:
    """The script is killed with all its ranks, so that none of its handlers writes a checkpoint on the way out."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    script = subprocess.Popen(command, cwd=folder, env=variables, stdout=2, start_new_session=True)
    try:
        # It is not reaped yet, so its id cannot go to another group.
        while not (answer.exists() or os.waitid(os.P_PID, script.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)):
            time.sleep(0.02)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(script.pid, signal.SIGKILL)
    return script.wait()
