"""Inside a script that `replay --rerun` has started: recognises the report's dataset, and replays the sample on it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
import itertools
import json
import os
import shutil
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
from .rebuild import subject_for
from .records import Whereabouts, difference, find_record, position_in_stream
from .trials import say
from .verdict import Verdict, replay

#: Enough for a sanity check or a look at a batch. More is taken for training.
_OTHER_BATCHES = 10
#: How far a loader with no length is followed past the failure.
_FURTHER_BATCHES = 1000

Candidate = tuple[Any, Whereabouts]


class Search:
    """Each method returns if the script is to go on. Otherwise it ends the process."""

    def __init__(
        self, report: str, timeout: float | None, folder: str, process: int, inline: bool, has_found: bool = False
    ) -> None:
        self._failure = reportfile.load(report)
        self._timeout = timeout
        self._replay_process = process
        #: Where the verdict goes.
        self._folder = folder
        #: Whether this process has taken the place of `replay --inline`.
        self._inline = inline
        self._name = self._failure.target.partition(".")[0]
        self._needs_loader = self._failure.stage in LOADER_STAGES
        self._has_found = has_found
        self._batches = 0
        #: The datasets that lack the report's record, by id, and a sentence about the closest of them.
        self._searched: dict[int, Any] = {}
        self._lost = ""

    def before_pass(self, loader: Any) -> None:
        if self._has_found or is_batcher(loader) != bool(self._failure.recipe.get("batcher")):
            return
        if found := self._choose(layers_of(getattr(loader, "dataset", None), subclasses=True)):
            if self._needs_loader or (self._failure.stage == "iteration" and not self._inline):
                self._finish(lambda: self._load_all(loader))
            self._finish(lambda: self._replay(found, loader))

    def before_call(self, function: Any, args: tuple[Any, ...]) -> None:
        recipe = self._failure.recipe
        if self._has_found or self._needs_loader or recipe.get("batcher"):
            return
        if recipe["method"] is None:
            if getattr(function, "__qualname__", None) == recipe["name"]:
                self._finish(lambda: self._replay([(function, Whereabouts())], None))
        elif found := self._choose(list(args[:1])):
            self._finish(lambda: self._replay(found, function))

    def before_batch(self) -> None:
        self._batches += 1
        if self._batches > _OTHER_BATCHES:
            self.before_training(f"asked other loaders for more than {_OTHER_BATCHES} batches")

    def before_training(self, sign: str = "began to train") -> None:
        """A validation set may be loaded only after an epoch, and training could overwrite a checkpoint."""

        def replay_or_refuse() -> Verdict:
            if not (self._needs_loader or self._failure.recipe.get("batcher")):
                found = [(one, Whereabouts()) for one in self._all_alike()] or self._holding_record(self._all_named())
                if found:
                    return self._replay(found, None)
            raise CannotRun(
                f"the script {sign} before it came to the report's {self._name}, so it was ended.{self._lost} "
                "Name a factory instead."
            )

        if not self._has_found:
            self._finish(replay_or_refuse)

    def _choose(self, datasets: list[Any]) -> list[Candidate]:
        """If the time has come to replay, all the datasets that could be the report's, with one of these first."""
        named = [one for one in datasets if type(one).__name__ == self._name]
        if exact := [one for one in named if not difference(one, self._failure)]:
            others = [one for one in self._all_alike() if all(one is not unwrap(other) for other in exact)]
            return [(one, Whereabouts()) for one in (*exact, *others)]
        if all(id(unwrap(one)) in self._searched for one in named) or self._all_alike():
            return []
        return self._holding_record(named) or self._holding_record(self._all_named())

    def _holding_record(self, datasets: list[Any]) -> list[Candidate]:
        found = []
        for one in datasets:
            if id(unwrap(one)) in self._searched:
                continue
            if not (record := find_record(one, self._failure)).lost:
                found.append((one, record))
                continue
            self._searched[id(unwrap(one))] = unwrap(one)
            if not self._lost or length_of(unwrap(one)) == self._failure.recipe.get("length"):
                self._lost = f" It built another {self._name}: {record.lost}."
                reportfile.write_atomically(os.path.join(self._folder, "lost"), self._lost, durable=False)
        return found

    def _all_named(self) -> list[Any]:
        name = self._failure.recipe["name"]
        return [one for one in gc.get_objects() if type(one).__qualname__ == name and unwrap(one) is one]

    def _all_alike(self) -> list[Any]:
        return [one for one in self._all_named() if not difference(one, self._failure)]

    def _replay(self, candidates: list[Candidate], holder: Any) -> Verdict:
        """`holder` is the loader or the sandboxed method through which the script has reached them."""
        load, options = processing_of(holder) if is_batcher(holder) else (load_sample, _options_of(holder))
        verdicts = []
        for candidate, record in candidates:
            subject = subject_for(self._failure, candidate, load, options, record)
            verdicts.append(replay(self._failure, subject, self._timeout, self._inline))
            if verdicts[-1].has_died:
                return verdicts[-1]
        return verdicts[0]

    def _load_all(self, loader: Any) -> Verdict:
        position = position_in_stream(self._failure) * (getattr(loader, "num_workers", 0) or 1)
        limit = max(length_of(loader) or 0, position) + _FURTHER_BATCHES
        say(f"Loading the batches of one pass, or at most {limit}.")
        try:
            count = sum(1 for _ in itertools.islice(loader, limit))
        except SandboxError as error:
            if not error.failure:
                raise
            lines = lines_without(str(dataclasses.replace(error.failure, report=None)), "carry on")
            is_same = error.failure.stage == self._failure.stage
            return Verdict(1, [*lines, "The loader fails again." if is_same else "It fails in another place."], True)
        more = " It may be endless, so the replay stops there." * (count == limit)
        return Verdict(0, [f"The loader does not fail this time, in {count} batches.{more}"])

    def _finish(self, work: Callable[[], Verdict]) -> None:
        self._has_found = True
        # A worker that is spawned from here on belongs to the replay, and must not wait for its end.
        os.environ[RERUN] = json.dumps(json.loads(os.environ.get(RERUN, "{}")) | {"has_found": True})
        if self._inline:
            self._answer_inline(work)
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
        shutil.rmtree(self._folder, ignore_errors=True)
        os._exit(verdict.status)


@functools.cache
def search() -> Search:
    return Search(**json.loads(os.environ[RERUN]))


def _options_of(holder: Any) -> Options | None:
    options = getattr(holder, "_isolate_options", None) or getattr(holder, "options", None)
    return dataclasses.replace(options, on_crash="raise", avoid=None) if isinstance(options, Options) else None
