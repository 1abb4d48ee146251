"""Python's command line, and the command that would start this program again."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False  # as in _imports.py
if TYPE_CHECKING:
    from typing import Any

#: In a fresh sandbox, its caller's `this_command()`.
inherited: dict[str, Any] | None = None

try:
    _first_folder: str | None = os.getcwd()  # Hydra changes it later.
except OSError:
    _first_folder = None


def split_flags(words: list[str]) -> tuple[list[str], list[str]]:
    """Splits what follows `python` into its flags, one to a word, and the program with its arguments."""
    flags, rest = [], list(words)
    while rest and rest[0].startswith("-") and rest[0] not in ("-", "--"):
        word = rest.pop(0)
        if word.startswith("--"):
            flags += [word, rest.pop(0)] if word == "--check-hash-based-pycs" and rest else [word]
            continue
        for end, letter in enumerate(word[1:], 2):
            if letter in "cmWX":  # These take the rest of the word, or else the next word.
                value = word[end:] or (rest.pop(0) if rest else "")
                if letter in "cm":
                    return flags, [f"-{letter}", value, *rest]
                flags += [f"-{letter}{value}"] if value else []
                break
            flags.append(f"-{letter}")
    return flags, rest


def program_name(program: list[str]) -> str:
    """A short name for the second half of `split_flags`."""
    first, second, *_ = [*program, "", ""]
    if first in ("", "-", "-c"):
        return "python"
    return second if first == "-m" else os.path.basename(os.path.normpath(second if first == "--" else first))


def this_command() -> dict[str, Any]:
    """The `words` after `python`, and the folder `cwd`; or `missing`, with the reason."""
    if inherited is not None:
        return inherited
    flags, program = split_flags(sys.orig_argv[1:])
    main, folder = sys.modules["__main__"], _first_folder
    file = getattr(main, "__file__", None)
    if main.__name__ == "__mp_main__" and file:  # multiprocessing has started this interpreter.
        program = [*(["-m", main.__spec__.name] if main.__spec__ else [file]), *sys.argv[1:]]
    elif file and program and file.endswith(f"/{program[0]}"):  # Python has joined the folder to the script's name.
        folder = file.removesuffix(f"/{program[0]}") or "/"
    is_notebook = "ipykernel" in sys.modules and "ipykernel" in program_name(program)
    if not program or program[0] in ("-", "-c") or is_notebook or folder is None:
        return {"missing": "the program was not started from a script"}
    return {"words": [*flags, *program], "cwd": folder, "torchrun": "TORCHELASTIC_RUN_ID" in os.environ}
