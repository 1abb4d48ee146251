"""Picks the command. Each command's module has `add_arguments(parser)` and `run(arguments) -> int`.

One that passes words on to another program also has `split_words(words)`, and gets those as `arguments.passed_on`.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib
import os
import signal
import sys
from collections.abc import Sequence
from types import ModuleType

from . import CannotRun, printable

COMMANDS = {
    "run": "run a training script, unedited, with every DataLoader protected",
    "demo": "watch real libraries crash and hang a DataLoader, then run under isolate",
    "doctor": "report what in this environment can crash or hang data loading",
    "check": "find which ways of loading break a dataset, and the cheapest cure",
    "scan": "list the samples of a dataset that crash or hang",
    "replay": "load the sample of a failure report again",
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        status = _dispatch(words)
        sys.stdout.flush()
    except CannotRun as refusal:
        message = "\n".join(map(printable, str(refusal).split("\n")))
        print(f"isolate {words[0]}: {message}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("\ninterrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader has closed the pipe, as `head` does. Python would fail again when it flushes stdout at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return status


def console_script() -> int:
    """`isolate COMMAND`. Python has put the script's folder on sys.path, where `-m` puts the working folder."""
    if sys.path and os.path.realpath(sys.path[0]) == os.path.dirname(os.path.realpath(sys.argv[0])):
        with contextlib.suppress(OSError):
            sys.path[0] = os.getcwd()
    return main()


def command_module(name: str) -> ModuleType:
    """A command that is a package keeps its __init__.py empty, so that its child processes import only their part."""
    module = importlib.import_module(f".{name}", __package__)
    return importlib.import_module(".command", module.__name__) if hasattr(module, "__path__") else module


def _require_linux() -> None:
    if sys.platform != "linux":
        raise CannotRun(
            f"the commands need Linux, and this is {sys.platform}. "
            "Your own program runs here without a sandbox if you set ISOLATE=off."
        )


def _dispatch(words: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m isolate", description="Find, explain and contain native faults in data loading."
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if words[:1] == [name]:  # Only the chosen command pays for its imports.
            _require_linux()
            module = command_module(name)
            module.add_arguments(command)
            own = words[1:]
            if hasattr(module, "split_words"):
                own, passed_on = module.split_words(own)
                command.set_defaults(passed_on=passed_on)
            status: int = module.run(_parse(command, own))
            return status
    parser.parse_args(words)  # It prints the help, or says what is wrong.
    parser.error("the command must come first")


def _parse(command: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    """Flags may stand between the other arguments, and a mistake gets the usage of the command itself."""
    arguments, unknown = command.parse_known_intermixed_args(words)
    if unknown:
        import difflib

        close = difflib.get_close_matches(unknown[0].partition("=")[0], command._option_string_actions, 1, 0.7)
        command.error(f"unrecognized arguments: {' '.join(unknown)}" + (f". Did you mean {close[0]}?" if close else ""))
    return arguments
