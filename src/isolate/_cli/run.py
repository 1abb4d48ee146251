"""`python -m isolate run`. It checks the options, and then replaces this process with the script's interpreter."""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import shutil
import signal
import sys
import sysconfig
from typing import Any

from isolate._startup.command import split_flags
from isolate._startup.environment import run_options, with_hook
from isolate._startup.flags import FLAGS

from . import CannotRun
from .flag_checks import try_lock, why_not_exception

_PYTHON = re.compile(r"python[\d.]*t?")
#: With these flags Python does not import the sitecustomize.py on PYTHONPATH.
_FLAGS_WITHOUT_HOOK = ("-I", "-E", "-S")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (SCRIPT | -m MODULE | COMMAND) [ARGS]"
    parser.allow_abbrev = False
    for flag in FLAGS:
        action = "append" if flag.repeats else "store"
        parser.add_argument(flag.name, action=action, dest=flag.option, metavar=flag.metavar, help=flag.help)
    parser.epilog = (
        "Options go before the script, and all that follows it is the script's. COMMAND is a launcher, such as "
        "torchrun. Exit status: the script's, or 2 if it could not be started."
    )


def split_words(words: list[str]) -> tuple[list[str], list[str]]:
    """Our options, and the program with its arguments, which argparse must never see."""
    names, at = {flag.name for flag in FLAGS}, 0
    while at < len(words) and words[at].startswith("-") and words[at][:2] not in ("-", "-m") and words[at] != "--":
        if re.fullmatch(r"-[^-h].*", words[at]):
            raise CannotRun(f"it has no option {words[at]}. Python's own flags go before `-m isolate`.")
        at += 2 if words[at] in names else 1
    return words[:at], words[at + (words[at : at + 1] == ["--"]) :]


def run(arguments: argparse.Namespace) -> int:
    variables = _variables_as_given()
    command = _command(arguments.passed_on)
    variables = with_hook(variables, _options(arguments))
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and a shell would inherit that.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execve(command[0], command, variables)
    except OSError as error:
        raise CannotRun(f"{command[0]} cannot be started: {error.strerror}") from None


def _options(arguments: argparse.Namespace) -> dict[str, Any]:
    """An outer `run` gives the defaults."""
    options = run_options() or {}
    for flag in FLAGS:
        if (text := getattr(arguments, flag.option)) is None:
            continue
        options[flag.option] = flag.read(",".join(text) if flag.repeats else text)
        if flag.option == "lock":
            for name in options["lock"]:
                reason, files = try_lock(name, arguments.passed_on)
                if reason:
                    raise CannotRun(f"--lock {name}: {reason}")
                print(f"isolate: --lock {name}: one thread at a time will enter {files}", file=sys.stderr, flush=True)
            continue
        from isolate._options import LOADER_OPTIONS, read_options  # It imports numpy, which takes time.

        if flag.option == "catch":
            for name in options["catch"]:
                if problem := why_not_exception(name, arguments.passed_on):
                    raise CannotRun(f"--catch {name}: {problem}")
            continue
        try:
            read_options({flag.option: options[flag.option]}, may_drop=True, names=LOADER_OPTIONS)
        except (TypeError, ValueError) as error:
            reason = re.sub(rf"^{flag.option}(, unless it is a function,)?", "it", str(error))
            raise CannotRun(f"{flag.name} {text}: {reason}") from None
    if folder := options.get("report_dir"):
        while not os.path.exists(folder):
            folder = os.path.dirname(folder)
        if not os.path.isdir(folder) or not os.access(folder, os.W_OK):
            raise CannotRun(f"--report-dir {options['report_dir']}: {folder} is not a folder that can be written to")
    return options


def _command(words: list[str]) -> list[str]:
    if not words or words == ["-m"]:
        raise CannotRun("name a script or a module, as in: python -m isolate run train.py --lr 3e-4")
    flags, own_program = split_flags(sys.orig_argv[1:])
    flags = flags if own_program[:1] == ["-m"] else []  # The flags of a console script are its installer's.
    program = _program(words[0])
    command = [program, *words[1:]] if program else [sys.executable, *flags, *words]
    if command[0] == sys.executable or _PYTHON.fullmatch(os.path.basename(command[0])):
        for flag in split_flags(command[1:])[0]:
            if flag in _FLAGS_WITHOUT_HOOK:
                raise CannotRun(f"under {flag}, Python skips the start-up hook that protects the script. Leave it out.")
    return command


def _program(word: str) -> str | None:
    """The executable that the word names. None if it is for Python to run."""
    if word == "-" or word.startswith("-m") or os.path.isfile(os.path.join(word, "__main__.py")):
        return None
    if os.path.exists(word) and not os.path.isdir(word):
        return os.path.abspath(word) if _is_other_program(word) else None
    # This environment comes first, since it may not be activated.
    own = [os.path.dirname(sys.executable), sysconfig.get_path("scripts")]
    if program := shutil.which(word, path=os.pathsep.join([*own, *os.get_exec_path()])):
        return program
    if os.path.isdir(word):
        raise CannotRun(f"the folder {os.path.abspath(word)} has no __main__.py")
    raise CannotRun(f"there is no file {os.path.abspath(word)}, and no command of that name")


def _is_other_program(path: str) -> bool:
    if path.endswith(".py") or not os.path.isfile(path) or not os.access(path, os.R_OK | os.X_OK):
        return False
    with open(path, "rb") as file:
        line = file.readline(256)
    return line.startswith(b"\x7fELF") or (line.startswith(b"#!") and b"python" not in line)


def _variables_as_given() -> dict[str, str]:
    """In the C locale Python sets LC_CTYPE, and the next interpreter would then not turn its UTF-8 mode on."""
    variables = dict(os.environ)
    with contextlib.suppress(OSError), open("/proc/self/environ", "rb") as file:
        entries = os.fsdecode(file.read()).split("\0")
        variables.pop("LC_CTYPE", None)
        for entry in entries:
            if entry.startswith("LC_CTYPE="):
                variables["LC_CTYPE"] = entry.partition("=")[2]
    return variables
