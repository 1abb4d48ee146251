"""Applies `catch=` in the process that runs a sample: under the decorator, and in a loader's worker."""

from __future__ import annotations

import pkgutil
import traceback
from collections.abc import Callable
from typing import Any

from isolate._diagnosis.origin import examine_exception, origin_of, take_origin
from isolate._diagnosis.text import plain
from isolate._errors import SandboxError
from isolate._options import ExceptionName, Options
from isolate._process import server
from isolate._process.protocol import STEP
from isolate._state.rng_checkpoint import RngCheckpoint
from isolate._supervise.back_off import BackOff
from isolate._supervise.retry import tells_of_fork
from isolate._supervise.run_log import warn_once

#: After its retries, a sample that has drawn random numbers is tried this often with the next ones.
_OTHER_DRAWS = 3
_PASSED_LATER = (
    "{} raised {}, and then passed with other random draws. It was delivered with those, and is not counted as bad. A "
    "random transform may fail on some of its draws."
)


class Catcher:
    """`root` holds the random generators that a sample may draw from, beside the global ones."""

    def __init__(self, options: Options, root: Any) -> None:
        assert server.current
        #: Whether a sample has returned.
        self.has_passed = False
        self._box = server.current.box
        self._kinds, self._retries = options.catch, options.retries
        self._checkpoint = RngCheckpoint(root)
        self._back_off = BackOff(options.retries)

    def run(self, load: Callable[..., Any], name: Callable[..., None], *args: Any, may_retry: bool = True) -> Any:
        """Returns `load(*args)`. `name(error, *args)` says in an exception whose it is.

        A sample that raises one of the exceptions to catch leaves the generators as they were, and each retry draws
        the same numbers. The last retry's exception is raised, with an incident in its Origin: a replay repeats that.
        """
        self._checkpoint.save()
        attempt, waited, retries = 0, 0.0, self._retries * may_retry
        last_retry: list[Any] = []  # It is emptied, or the exception and its traceback would form a cycle.
        while True:
            try:
                value = load(*args)
            except Exception as error:
                name(error, *args)
                if not self._catches(error):
                    raise
                if attempt <= retries:
                    incident, sample = examine_exception(error, self._box.note()), origin_of(error).sample
                    last_retry[:] = error, origin_of(error)
                take_origin(error)
                # If the draws are at fault, every later sample would get the same ones, and be blamed in turn.
                tries_other_draws = 0 < retries <= attempt < retries + _OTHER_DRAWS and self._checkpoint.has_drawn()
                if not tries_other_draws:
                    self._undo_draws()
                if attempt >= retries and not tries_other_draws:
                    break
            else:
                last_retry.clear()
                if attempt > retries:
                    warn_once(("other draws", incident.site), plain(_PASSED_LATER.format(sample, incident.detail), 900))
                if not self.has_passed:
                    self.has_passed = True
                    self._checkpoint.find_generators()  # Many datasets make theirs in the first sample.
                return value
            if tries_other_draws:
                self._box.progress[STEP] += 1  # Each attempt has its own time limit.
            else:
                waited += self._back_off.wait(incident.site, attempt, self._box.progress)
            attempt += 1
            self._box.clear_note()
        self._back_off.note_wasted(incident.site, waited)
        vars(origin_of(last_retry[0])).update(vars(last_retry.pop()), incident=incident)
        raise last_retry.pop()

    def _undo_draws(self) -> None:
        self._checkpoint.restore()
        for path in self._checkpoint.find_generators()[:1]:
            warn_once(
                ("draws not undone", path),
                f"the generator {path} was made inside a sample, so the draws of a sample that raised could not be "
                "undone. If later samples draw from it, they differ from those of a run that skips the bad sample. "
                "Make it in __init__, setup= or worker_init_fn.",
            )

    def _catches(self, error: Exception) -> bool:
        origin = origin_of(error)
        if origin.is_exempt or origin.may_be_end or isinstance(error, SandboxError | StopIteration):
            return False
        is_named = any(isinstance(error, _class_of(kind)) for kind in self._kinds)
        return is_named and not tells_of_fork("".join(traceback.format_exception(error)))


def _class_of(kind: type[Exception] | ExceptionName) -> Any:
    if not isinstance(kind, ExceptionName):
        return kind
    try:
        if isinstance(found := pkgutil.resolve_name(kind if "." in kind else f"builtins.{kind}"), type):
            return found
    except (ImportError, AttributeError):
        pass
    warn_once(("no such exception", kind), f"--catch {kind} catches nothing, since the script has no such class.")
    return ()
