"""A place for one sandbox at a time, which outlasts the sandbox's death."""

from __future__ import annotations

import functools
import logging
import os
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from isolate._diagnosis.text import plain
from isolate._errors import SandboxError
from isolate._options import Options
from isolate._process import existing_files
from isolate._process.exiting import StoppedWhenFreed
from isolate._process.outcomes import Died, Outcome, Raised, ReplyUnreadable, Stalled
from isolate._process.protocol import Handler
from isolate._process.sandbox import Sandbox
from isolate._process.template import Template
from isolate._state import transfer
from isolate._state.nodes import Node
from isolate._supervise import restarts
from isolate._supervise.loans import Loans
from isolate._supervise.retry import Attempt
from isolate._supervise.run_log import run_log
from isolate._supervise.start_method import StartMethod


class Suspicion(NamedTuple):
    """Why work is tried in a fresh interpreter, though its own sandbox has not failed for certain."""

    outcome: Stalled | Raised
    #: "setup" if it arose in setup= or worker_init_fn, and "sample" if later.
    phase: str
    is_stream: bool


class SandboxSlot(StoppedWhenFreed):
    """Starts a fork or a fresh interpreter, transfers a dataset to the latter, and makes each failure an Attempt.

    A CallSlot serves calls and follows its caller's state. A WorkerSlot serves a loader's queue of batches.
    """

    sandbox: Sandbox | None = None
    #: Set while the slot is on trial.
    suspicion: Suspicion | None = None
    #: Whether a fresh interpreter is to run constructors again, and whether that would make a difference.
    rebuilds = could_rebuild = False
    #: Whether a fresh interpreter has done no better at the work that the sandbox is in.
    _was_tried = False
    #: Whether its sandbox works only while the caller waits.
    _takes_turns = False
    #: Whether the present sandbox has given a sample.
    _has_passed = False

    def __init__(self, options: Options, is_fresh: bool = False) -> None:
        self.is_fresh = is_fresh
        #: What a fresh interpreter did not get of the dataset, for the log.
        self.losses: set[str] = set()
        self._options = options
        #: Counts the requests for samples that the present sandbox has answered.
        self._served = 0
        #: The process that has started the latest sandbox.
        self._started_by = 0

    @property
    def is_running(self) -> bool:
        return self.sandbox is not None and self.sandbox.is_open

    def stop(self, grace: float = 0.0) -> None:
        """Ends the sandbox. The next request starts another."""
        sandbox, self.sandbox = self.sandbox, None
        if sandbox:
            sandbox.stop(grace)

    def close(self) -> None:
        self.stop()

    def recovers(self, seconds: float) -> bool:
        """Gives a stalled sandbox that much more time."""
        assert self.sandbox
        progress = self.sandbox.await_progress(seconds)
        if not isinstance(progress, bool | Died):
            self._keep(progress)
        return bool(progress) and not isinstance(progress, Died)

    def _keep(self, outcome: Outcome) -> None:
        """Keeps what has come from the sandbox until it is asked for."""
        raise NotImplementedError

    def _start(
        self, make_handler: Callable[[], Handler], start_method: StartMethod, template: Template | None = None
    ) -> Sandbox:
        """Raises SandboxError if a limit is reached, or the interpreter cannot run."""
        self._make_way()
        lent = Loans(() if self.is_fresh else start_method.borrowed, self._takes_turns)
        if self.suspicion:
            make_handler = functools.partial(_on_trial, make_handler)
        self.sandbox = Sandbox(
            self._options.launch,
            make_handler,
            self.is_fresh,
            template,
            lent.inodes,
            lent.give_back,
            not self._options.starts_fresh,
        )
        return self.sandbox

    def _make_way(self) -> None:
        """For a new sandbox."""
        self.stop()
        self._served, self._has_passed, self.could_rebuild = 0, False, False
        self._started_by = os.getpid()

    def _pack(self, root: Any, name: str, nodes: Iterable[Node], known: dict[int, Any], dataset: Any) -> bytes:
        """Pickles `root` for the fresh interpreter. With setup=, the handles of `dataset` may be left out."""
        assert self.sandbox
        patched = dataset if self._options.setup else None
        pickled, losses, mismatches, could_rebuild, shares_state = transfer.pack(
            self.sandbox.side, root, name, nodes, known, patched, rebuilds=self.rebuilds
        )
        if shares_state and self.suspicion and self.suspicion.is_stream:
            raise SandboxError("a second pass over the stream might claim its items through the memory that it shares")
        self.could_rebuild |= could_rebuild
        self.losses |= losses
        for mismatch in sorted(mismatches) if self._options.starts_fresh else ():  # Otherwise StartMethod tells them.
            if run_log().learn("mismatch", mismatch):
                logging.getLogger("isolate").warning("isolate: in a fresh interpreter, %s.", plain(mismatch, 600))
        return pickled

    @staticmethod
    def _refused(error: SandboxError) -> Raised:
        """Without its frames, which would keep a dropped iterator and its workers alive until a collection."""
        error.__context__ = None
        return Raised(error.with_traceback(None))

    def _failed(self, outcome: Raised | Died | ReplyUnreadable, stage: str | None, result: str = "") -> Attempt:
        """Stops the sandbox, unless the code in it has merely raised. `result` names what was to come back."""
        facts = {"was_alone": not self._served, "was_tried": self._was_tried, "was_cold": not self._has_passed}
        attempt = Attempt(_as_error(outcome, result), self.is_fresh, stage)._replace(**facts)  # type: ignore[arg-type]
        restarts.this_thread.restarts += attempt.has_died
        if attempt.is_in_start_up or not isinstance(outcome, Raised):
            self.stop()
        return attempt


def _on_trial(make_handler: Callable[[], Handler]) -> Handler:
    """In the sandbox. The program may be healthy, so a constructor that runs again must not destroy its files."""
    existing_files.trial_began = existing_files.now()
    return make_handler()


def _as_error(outcome: Raised | Died | ReplyUnreadable, result: str) -> Raised | Died:
    if not isinstance(outcome, ReplyUnreadable):
        return outcome
    error = SandboxError(f"{result} cannot be unpickled in the caller: {outcome.reason}")
    error.__cause__ = outcome.cause.take() if outcome.cause else None
    return Raised(error)
