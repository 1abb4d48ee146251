"""What a report says of running its failure again: the program's command, and the form of `replay` that can do it."""

from __future__ import annotations

import os
import re
from typing import Any

from isolate._diagnosis.failure import Failure
from isolate._diagnosis.values import Unrestored, decode_index, encode_index
from isolate._startup.command import this_command
from isolate._startup.environment import run_options, users_path
from isolate._supervise import recipe as recipes

#: Only a pass over the script's own loader reaches these.
LOADER_STAGES = ("collate_fn", "worker_init_fn")
_DATASET_STAGES = (None, "start", "setup", "iteration", "__getitems__")
#: Ends a recipe's factory in place of arguments that may hold a secret.
WITHHELD_ARGUMENTS = "(...)"
_MAX_COMMAND = 64_000


def how_started() -> dict[str, Any]:
    """The part of a recipe that is about the program."""
    command = this_command()
    folder = command.get("cwd", "")
    if recipes.factory:  # The command has the factory's arguments, and is never started again.
        command = {"missing": "the report is from a scan"}
    elif "words" in command:
        command = {**command, "options": run_options()}
        if sum(map(len, command["words"])) > _MAX_COMMAND:
            command = {"missing": "the script's command is too long to keep"}
        elif secret := _secret_among(command["words"]):
            command = {"missing": f"the script's command was not kept, since {secret} may hold a secret"}
    return {"command": command, "path": [os.path.join(folder, entry) for entry in users_path(os.environ)]}


def how_to_replay(failure: Failure) -> str:
    """As for Failure.replay."""
    recipe = failure.recipe
    fallback = "rerun" if "words" in recipe["command"] and not recipe["factory"] else None
    if failure.stage in LOADER_STAGES:
        return fallback or "no"
    is_lost = "missing" in recipe.get("call", {}) or isinstance(decode_index(encode_index(failure.index)), Unrestored)
    if is_lost or failure.cause == "killed" or failure.stage not in _DATASET_STAGES:
        return "no"
    if recipe["factory"]:
        return "no" if recipe["factory"].endswith(WITHHELD_ARGUMENTS) else "report"
    if recipe.get("batcher") or "missing" in recipe.get("constructor", {}) or "<" in recipe["name"]:
        return fallback or "no"
    if recipe["module"] == "__main__":  # Its class may need what the script's own work has set up.
        return fallback or ("report" if recipe["file"] else "no")
    return "report"


def _secret_among(words: list[str]) -> str | None:
    """Finds `--token X`, `--api-key=X` and Hydra's `db.password=X`. It names only a flag, which is no value."""
    for word in words:
        name = word.partition("=")[0] if word.startswith("-") or "=" in word else ""
        if recipes.looks_secret(re.sub(r"\W", "_", name), word):
            return name if re.fullmatch(r"--[\w.-]+", name) else "an argument"
    return None
