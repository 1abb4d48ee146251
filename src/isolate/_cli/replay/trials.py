"""Runs a sequence of samples in a new sandbox, and says where it ended."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import itertools
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from isolate._calls.bound_call import BoundCall
from isolate._calls.function import Sandboxed
from isolate._diagnosis.facts import Incident
from isolate._errors import SandboxError
from isolate._options import Options, takes_dataset
from isolate._state.rng_adapters import global_states, set_global_states
from isolate._state.targets import target_for
from isolate._supervise import retry
from isolate._supervise.retry import Attempt, RetryPolicy

from .. import CannotRun, printable
from .rebuild import Subject

_CUT_SHORT = "isolate: cut short"


@dataclasses.dataclass(eq=False)
class Step:
    """One sample. If it has no states, it takes those that the step before has left, and keeps them."""

    index: Any
    random_states: dict[str, bytes] | None = None


class Death(NamedTuple):
    step: Step
    incident: Incident
    #: Set if it was not in the sample.
    stage: str | None


class Trials:
    def __init__(self, subject: Subject, options: Options) -> None:
        self.subject = subject
        self.options = options
        #: How the last step of the last trial failed, if it did.
        self._failed: Attempt | None = None
        #: Whether that step was a stream, which has been left at the subject's max_items.
        self.was_cut_short = False

    @property
    def error(self) -> BaseException | None:
        """What the last step of the last trial raised."""
        return self._failed.error if self._failed and not self._failed.has_died else None

    def run(self, steps: Sequence[Step]) -> Death | None:
        """What the RetryPolicy would move to a fresh interpreter at once in training is moved there here too."""
        death = self._run(steps)
        policy = RetryPolicy(1, self.options.start_is_automatic)
        if self._failed and policy.decide([self._failed]).step is retry.Step.GO_FRESH:
            forked, self.options = self.options, dataclasses.replace(self.options, start="fresh")
            try:
                return self._run(steps)
            except CannotRun:
                self.options = dataclasses.replace(forked, start="fork")
        return death

    def run_inline(self, steps: Sequence[Step]) -> None:
        subject, setup = self.subject, self.options.setup
        if setup:
            setup(*[subject.thing] * takes_dataset(setup))
        subject.rewind_generators()
        function, owner = self._work()
        for step in steps:
            set_global_states(step.random_states or {})
            function(*owner, step.index)

    def _run(self, steps: Sequence[Step]) -> Death | None:
        work, owner = self._work()
        function = Sandboxed(work, self.options, "__getitem__")
        call = BoundCall(self.options, [target_for(one) for one in (function, *owner)], is_private=True)
        self.subject.rewind_generators()
        try:
            for step in steps:
                step.random_states = step.random_states or global_states()
                set_global_states(step.random_states)
                result = call.try_call(step.index)
                self._failed = attempt = result if isinstance(result, Attempt) else None
                self.was_cut_short = (
                    bool(self.subject.call) and not isinstance(result, Attempt) and result.value == _CUT_SHORT
                )
                if attempt is None:
                    continue
                if attempt.has_died:
                    return Death(step, attempt.incident, attempt.stage)
                if isinstance(self.error, SandboxError) and not self.error.failure:
                    raise CannotRun(str(self.error))
                if attempt.stage:
                    raise CannotRun(f"its sandbox did not start: {self.error!r}")
        finally:
            call.close()
        return None

    def _work(self) -> tuple[Any, list[Any]]:
        """A function of an index, and the dataset if that comes first among its arguments."""
        thing, method, call = self.subject.thing, self.subject.method, self.subject.call
        if call is None:
            return self.subject.load, [thing]
        if method is None:
            return functools.partial(_call_function, thing, call, self.subject.max_items), []
        return functools.partial(_call_method, method, call, self.subject.max_items), [thing]


def _call_method(name: str, call: Any, limit: int, dataset: Any, index: Any) -> str | None:
    return _call_function(getattr(dataset, name), call, limit, index, is_stream=name == "__iter__")


def _call_function(function: Any, call: Any, limit: int, index: Any, is_stream: bool = False) -> str | None:
    result = function(*call[0], **call[1])
    if is_stream or inspect.isgenerator(result):
        return _CUT_SHORT if sum(1 for _ in itertools.islice(result, limit)) == limit else None
    return None


def say(line: str) -> None:
    print(printable(line), file=sys.stderr, flush=True)
