"""Inside a script that `replay --rerun` has started: recognises the report's dataset, and replays the sample on it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any

from isolate._diagnosis import reportfile
from isolate._errors import SandboxError
from isolate._options import Options
from isolate._startup.environment import RERUN
from isolate._supervise.fingerprint import length_of
from isolate._supervise.reproduce import LOADER_STAGES
from isolate._supervise.subsets import layers_of, unwrap

from .. import CannotRun, lines_without, printable
from ..samples import is_batcher, load_sample, processing_of
from .rebuild import difference, subject_for
from .trials import say
from .verdict import Verdict, replay


class Search:
    """Each method returns if the script is to go on. Otherwise it ends the process."""

    def __init__(self, report: str, timeout: float | None, folder: str | None, process: int) -> None:
        self._failure = reportfile.load(report)
        self._timeout = timeout
        self._replay_process = process
        #: Where the verdict goes. None if this process has taken the place of `replay --inline`.
        self._folder = folder
        self._name = self._failure.target.partition(".")[0]
        self._needs_loader = self._failure.stage in LOADER_STAGES
        self._has_found = False

    def before_pass(self, loader: Any) -> None:
        if self._has_found or is_batcher(loader) != bool(self._failure.recipe.get("batcher")):
            return
        if found := self._choose(layers_of(getattr(loader, "dataset", None), subclasses=True)):
            if self._needs_loader or (self._failure.stage == "iteration" and self._folder):
                self._finish(lambda: self._load_all(loader))
            self._finish(lambda: self._replay(found, loader))

    def before_call(self, function: Any, args: tuple[Any, ...]) -> None:
        recipe = self._failure.recipe
        if self._has_found or self._needs_loader or recipe.get("batcher"):
            return
        if recipe["method"] is None:
            if getattr(function, "__qualname__", None) == recipe["name"]:
                self._finish(lambda: self._replay([function], None))
        elif found := self._choose(list(args[:1])):
            self._finish(lambda: self._replay(found, function))

    def before_training(self) -> None:
        """A validation set may be loaded only after an epoch, and training could overwrite a checkpoint."""

        def replay_or_refuse() -> Verdict:
            if not (self._needs_loader or self._failure.recipe.get("batcher")) and (found := self._all_alike()):
                return self._replay(found, None)
            raise CannotRun(
                f"the script began to train before it came to the report's {self._name}, and a replay never trains. "
                "Name a factory instead."
            )

        if not self._has_found:
            self._finish(replay_or_refuse)

    def _choose(self, datasets: list[Any]) -> list[Any]:
        """If one of these is the report's, all that could be, with that one first."""
        length = self._failure.recipe.get("length")
        near = [one for one in datasets if type(one).__name__ == self._name and length_of(unwrap(one)) == length]
        if not near:
            return []
        alike = self._all_alike()
        if exact := [one for one in near if not difference(one, self._failure)]:
            return [*exact, *(one for one in alike if all(one is not unwrap(other) for other in exact))]
        if alike:
            return []
        say(f"This may not be the sample that failed: {difference(near[0], self._failure)}.")
        return near

    def _all_alike(self) -> list[Any]:
        name = self._failure.recipe["name"]
        named = [one for one in gc.get_objects() if type(one).__qualname__ == name and unwrap(one) is one]
        return [one for one in named if not difference(one, self._failure)]

    def _replay(self, candidates: list[Any], holder: Any) -> Verdict:
        """`holder` is the loader or the sandboxed method through which the script has reached them."""
        load, options = processing_of(holder) if is_batcher(holder) else (load_sample, _options_of(holder))
        verdicts = []
        for candidate in candidates:
            subject = subject_for(self._failure, candidate, load, options)
            verdicts.append(replay(self._failure, subject, self._timeout, inline=not self._folder))
            if verdicts[-1].has_died:
                return verdicts[-1]
        return verdicts[0]

    def _load_all(self, loader: Any) -> Verdict:
        say("Loading the batches of one pass.")
        try:
            count = sum(1 for _ in loader)
        except SandboxError as error:
            if not error.failure:
                raise
            lines = lines_without(str(dataclasses.replace(error.failure, report=None)), "carry on")
            is_same = error.failure.stage == self._failure.stage
            return Verdict(1, [*lines, "The loader fails again." if is_same else "It fails in another place."], True)
        return Verdict(0, [f"The loader does not fail this time, in {count} batches."])

    def _finish(self, work: Callable[[], Verdict]) -> None:
        self._has_found = True
        if self._folder is None:
            self._answer_inline(work)
        assert self._folder
        with contextlib.suppress(OSError):  # Of several ranks or workers, only the first goes on.
            os.mkdir(os.path.join(self._folder, "taken"))
            try:
                verdict = work()
            except CannotRun as refusal:
                verdict = Verdict(2, [str(refusal)])
            except Exception as error:
                verdict = Verdict(2, [f"the replay raised {type(error).__name__}: {error}"])
            reportfile.write_atomically(os.path.join(self._folder, "verdict"), json.dumps(verdict), durable=False)
        # A launcher would end the job if this process left. So it waits for `replay` to kill it, or to be gone.
        while os.path.exists(f"/proc/{self._replay_process}"):
            time.sleep(0.1)
        os._exit(2)

    def _answer_inline(self, work: Callable[[], Verdict]) -> None:
        try:
            verdict = work()
        except CannotRun as refusal:
            verdict = Verdict(2, [f"isolate replay: {refusal}"])
        except Exception:
            sys.excepthook(*sys.exc_info())
            verdict = Verdict(1, [])
        print("\n".join(map(printable, verdict.lines)), flush=True)
        os._exit(verdict.status)


@functools.cache
def search() -> Search:
    return Search(**json.loads(os.environ[RERUN]))


def _options_of(holder: Any) -> Options | None:
    options = getattr(holder, "_isolate_options", None) or getattr(holder, "options", None)
    return dataclasses.replace(options, on_crash="raise", avoid=None) if isinstance(options, Options) else None
