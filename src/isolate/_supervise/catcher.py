"""Applies `catch=` in the process that runs a sample: under the decorator, and in a loader's worker."""

from __future__ import annotations

import itertools
import pkgutil
import traceback
from collections.abc import Callable
from typing import Any

from isolate._diagnosis.facts import Incident
from isolate._diagnosis.origin import Origin, examine_exception, origin_of, take_origin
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
        #: For a loop of the caller's own: call it before each sample, and `takes` and `retry` if that raises.
        self.save = self._checkpoint.save
        #: The latest exception with the sample's own draws. In a local variable, it would form a cycle with its frame.
        self._taken: tuple[Exception, Origin, Incident] | None = None

    def run(self, load: Callable[..., Any], name: Callable[..., None], *args: Any, may_retry: bool = True) -> Any:
        """Returns `load(*args)`. `name(error, *args)` says in an exception whose it is.

        A sample that raises one of the exceptions to catch leaves the generators as they were, and each retry draws
        the same numbers. The last retry's exception is raised, with an incident in its Origin: a replay repeats that.
        """
        self.save()
        try:
            value = load(*args)
        except Exception as error:
            name(error, *args)
            if not self.takes(error):
                raise
        else:
            return value if self.has_passed else self._first_passed(value)
        return self.retry(load, name, *args, may_retry=may_retry)

    def takes(self, error: Exception) -> bool:
        """Whether an exception that has been named is to be caught. If so, `retry` or `let_go` must follow."""
        if is_caught := self._catches(error):
            self._taken = error, take_origin(error), examine_exception(error, self._box.note())
        return is_caught

    def retry(self, load: Callable[..., Any], name: Callable[..., None], *args: Any, may_retry: bool = True) -> Any:
        """The rest of `run`. Call it outside the `except` block, or each exception would be chained to the first."""
        retries, waited = self._retries * may_retry, 0.0
        try:
            for attempt in itertools.count():
                assert self._taken
                sample, incident = self._taken[1].sample, self._taken[2]
                if attempt < retries:
                    self._undo_draws()
                    waited += self._back_off.wait(incident.site, attempt, self._box.progress)
                # If the draws are at fault, every later sample would get the same ones, and be blamed in turn.
                elif retries and attempt < retries + _OTHER_DRAWS and self._checkpoint.has_drawn():
                    self._box.progress[STEP] += 1  # Each attempt has its own time limit.
                else:
                    break
                self._box.clear_note()
                try:
                    value = load(*args)
                except Exception as error:
                    name(error, *args)
                    if not (self.takes(error) if attempt < retries else self._catches(error)):
                        raise
                    take_origin(error)
                    continue
                if attempt >= retries:
                    warn_once(("other draws", incident.site), plain(_PASSED_LATER.format(sample, incident.detail), 900))
                return value if self.has_passed else self._first_passed(value)
            self._undo_draws()
            self._back_off.note_wasted(incident.site, waited)
            assert self._taken
            vars(origin_of(self._taken[0])).update(vars(self._taken[1]), incident=incident)
            raise self._taken[0]
        finally:
            self._taken = None

    def let_go(self) -> None:
        """Undoes the draws of the attempt that has raised, and makes no other."""
        self._taken = None
        self._undo_draws()

    def _first_passed(self, value: Any) -> Any:
        self.has_passed = True
        self._checkpoint.find_generators()  # Many datasets make theirs in the first sample.
        return value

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
