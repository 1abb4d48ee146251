"""A place for one sandbox at a time, with the watch on the datasets that it serves."""

from __future__ import annotations

import functools
import pickle
import re
import sys
import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from isolate import _torch_internals
from isolate._errors import SandboxError
from isolate._options import Options
from isolate._process import exceptions
from isolate._process.child import reap_the_dying
from isolate._process.protocol import RETURNED, UNREADABLE
from isolate._process.sandbox import Sandbox
from isolate._state import transfer
from isolate._state.pickling import CannotTransfer, TransferPickler
from isolate._state.rng_adapters import global_states
from isolate._state.targets import Target
from isolate._state.tracker import StateTracker
from isolate._supervise import hazards
from isolate._supervise.call_handler import CALL, OPEN, PREPARE, CallHandler, fresh_handler
from isolate._transport.channel import Unreadable
from isolate._transport.codec import Encoder, Side, explain

_EVERYTHING = 0  # No target has this token.


class Raised(Exception):
    """The code in the sandbox raised `error`."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


class _OutOfStep(Exception):
    """The sandbox cannot be told what the caller now has. A new one will have it from the start."""


class SandboxSlot:
    """A forked seat serves the residents that it was given. A fresh one takes in any."""

    def __init__(self, options: Options, is_fresh: bool, residents: list[Target]) -> None:
        self.kind = options.kind
        self.is_fresh = is_fresh
        self.residents = {target.token: target for target in residents}
        self.sandbox: Sandbox | None = None
        #: Held during a call.
        self.busy = threading.Lock()
        #: Counts its sandboxes, and the calls that the present one has answered.
        self.starts = self.served = 0
        #: "start" or "setup" while the sandbox is not yet in a sample.
        self.stage: str | None = None
        self.losses: set[str] = set()
        #: The global generators when the present sandbox began, for `replay`.
        self.first_random_states: dict[str, bytes] | None = None
        self.watch: StateTracker | None = None
        self._options = options
        self._has_torch = False
        self._users: set[int] = set()
        self._prepared: set[tuple[int, ...]] = set()
        self._gone: list[int] = []
        for target in residents:
            target.hosts.add(self)

    def __del__(self) -> None:
        self.close()

    def call(self, action: int, tokens: tuple[int, ...], args: Any, kwargs: Any, timeout: Any, name: Any) -> Any:
        """One try. Raises Died, or Raised."""
        try:
            try:
                if tokens not in self._prepared or self._gone or ("torch" in sys.modules) != self._has_torch:
                    return self._start_and_call(action, tokens, args, kwargs, timeout, name)
                return self._request(action, tokens, args, kwargs, timeout, name, False)
            except _OutOfStep as error:
                self.stop()
                if action > OPEN:
                    raise SandboxError(
                        f"{name()} was changed in a way that its stream cannot follow: {error}"
                    ) from None
            try:
                return self._start_and_call(action, tokens, args, kwargs, timeout, name)
            except _OutOfStep as error:
                self.stop()
                raise SandboxError(f"the sandbox cannot load the arguments of {name()}: {error}") from None
        except BaseException as error:
            sandbox = self.sandbox
            # A signal handler may raise at any line, and leave a change unsent or a message half staged.
            is_ours = isinstance(error, Raised | SandboxError | pickle.PicklingError)
            if sandbox and not (is_ours and sandbox.is_open and sandbox.sent == sandbox.answered):
                self.stop()
            raise

    def admit(self, residents: list[Target]) -> None:
        for target in residents:
            self.residents[target.token] = target
            target.hosts.add(self)

    def has_users(self) -> bool:
        return any(target.get() is not None for target in list(self.residents.values())) and (
            bool(self._users) or not self.starts
        )

    def last_call(self) -> float:
        return max((view.last_call for view in self.watch.views.values()), default=0.0) if self.watch else 0.0

    def self_changing(self, token: int) -> set[str]:
        """The attributes of a dataset that its calls have changed, in themselves or further in."""
        graph = self.watch.graph if self.watch else None
        names = set()
        for node in graph.reach.get(token, ()) if graph else ():
            path = graph.paths[node.number] if graph else ""
            written = getattr(node, "written", ())
            if written or getattr(node, "was_used", False):
                names |= {re.split(r"[.\[]", path)[1]} if path else set(written)
        return names

    def renew(self) -> None:
        """Has the next call start a new sandbox. Any thread may call this."""
        self._gone.append(_EVERYTHING)

    def forget(self, token: int) -> None:
        """A target is gone. Any thread may call this, at any time."""
        self._gone.append(token)
        self._users.discard(token)
        if not self._users and self.busy.acquire(blocking=False):
            try:
                self.close()
            finally:
                self.busy.release()

    def stop(self) -> None:
        """Ends the sandbox. The next call starts another."""
        sandbox, self.sandbox = self.sandbox, None
        self._prepared.clear()
        if sandbox:
            sandbox.stop()

    def close(self) -> None:
        """Also lets go of the datasets' parts."""
        self.stop()
        reap_the_dying()
        watch, self.watch = self.watch, None
        if watch:
            watch.graph.release()

    def _start_and_call(
        self, action: int, tokens: tuple[int, ...], args: Any, kwargs: Any, timeout: Any, name: Any
    ) -> Any:
        while self._gone:
            token = self._gone.pop()
            if token == _EVERYTHING and action <= OPEN:
                self.close()
            self.residents.pop(token, None)
            self._prepared = {prepared for prepared in self._prepared if token not in prepared}
            if self.watch:
                self.watch.forget(token)
        if ("torch" in sys.modules) != self._has_torch and action <= OPEN:
            self.close()  # There is one more generator to keep in step.
            self._has_torch = "torch" in sys.modules
        is_new = self.sandbox is None
        self._users.add(tokens[-1])
        if is_new:
            self.stage = "start"
            (self._start_fresh if self.is_fresh else self._fork)()
        if tokens not in self._prepared:
            self._prepare(tokens, name)
        self.stage = None
        return self._request(action, tokens, args, kwargs, timeout, name, is_new)

    def _fork(self) -> None:
        if self.watch is None:
            self.watch = self._new_watch(Side(is_caller=True, forked=True))
            self.watch.add(list(self.residents))
        graph = self.watch.graph
        roots = {token: target.get() for token, target in self.residents.items()}
        self.watch.before_fork()
        files = hazards.flush_writable_files(graph)
        self._begin(Sandbox(self._options.launch, lambda: CallHandler(graph, roots, files), is_fresh=False))

    def _start_fresh(self) -> None:
        self.close()
        sandbox = Sandbox(self._options.launch, functools.partial(fresh_handler, self._has_torch), is_fresh=True)
        self._begin(sandbox)
        self.watch = self._new_watch(sandbox.channel.side)
        self.watch.send_settings()

    def _begin(self, sandbox: Sandbox) -> None:
        self.sandbox = sandbox
        self.starts += 1
        self.served = 0
        self.first_random_states = global_states()

    def _new_watch(self, side: Side) -> StateTracker:
        residents = self.residents  # The watch must not refer to the seat, which stops its sandbox when it is freed.

        def find(token: int) -> Any:
            return residents[token].get() if token in residents else None

        return StateTracker(find, lambda deltas, known: TransferPickler(side, known).ship(deltas, "a change"))

    def _prepare(self, tokens: tuple[int, ...], name: Callable[[], str]) -> None:
        """Brings the target into the sandbox and runs setup=, with no time limit."""
        assert self.watch and self.sandbox
        options = self._options
        if self.is_fresh:
            try:
                for token in reversed(tokens):
                    self._adopt(token, is_dataset=token != tokens[0])
            except BaseException:
                self.close()
                raise
        elif not options.setup:
            hazards.warn_of_shared_handles(self.watch.graph, tokens[1:], name)
        if self.is_fresh or options.setup or options.max_memory:
            self.stage = "setup" if options.setup and not self.is_fresh else "start"
            info = _torch_internals.worker_info()
            worker = info and (info.id, info.num_workers, info.seed)
            status, value, _ = self._exchange((PREPARE, tokens, (worker,), {}), None, name)
            if status != RETURNED:
                self.stop()
                raise Raised(exceptions.unpack(value))
        self._prepared.add(tokens)

    def _adopt(self, token: int, is_dataset: bool) -> None:
        assert self.watch and self.sandbox
        if token in self.watch.graph.reach:
            return
        root = self.residents[token].get()
        patched = root if is_dataset and self._options.setup else None
        pickler = TransferPickler(self.sandbox.channel.side, self.watch.known_objects(), patched)
        place, known = len(self.watch.updates), set(self.watch.graph.nodes)
        self.watch.add([token])
        nodes = [node for node in self.watch.graph.reach[token] if node.number not in known]
        name = type(root).__name__ if is_dataset else root.name
        self.watch.updates.insert(place, ("adopt", token, transfer.pack(pickler, root, name, nodes)))
        self.losses |= pickler.memory.losses

    def _request(
        self, action: int, tokens: tuple[int, ...], args: Any, kwargs: Any, timeout: Any, name: Any, is_new: bool
    ) -> Any:
        watch = self.watch
        assert watch
        view = changes = None
        try:
            try:
                begun = watch.begin(tokens, args[0] if args else None, is_new)
            except CannotTransfer as error:
                raise _OutOfStep(str(error)) from None
            status, value, changes = self._exchange((action, tokens, args, kwargs), timeout, name)
            view = begun
        finally:
            watch.end(view, changes)
        self.served += 1
        if changes:
            hazards.warn_of_copied_generators(watch.graph, changes, name)
        if action == CALL and self.sandbox and self.sandbox.needs_renewal:
            self.stop()
        if status != RETURNED:
            raise Raised(exceptions.unpack(value))
        return value

    def _exchange(self, request: tuple[Any, ...], timeout: Any, name: Any) -> Any:
        sandbox, watch = self.sandbox, self.watch
        assert sandbox and watch
        try:
            sandbox.channel.stage((*request, watch.updates))
        except (MemoryError, OSError) as error:
            raise SandboxError(f"there is no room to send the arguments of {name()}: {error}") from error
        except Exception as error:
            given = SimpleNamespace(args=request[2], kwargs=request[3])
            reason = explain(given, "", error, Encoder(sandbox.channel.side).encode).removeprefix(".")
            raise pickle.PicklingError(f"{name()} cannot be called in its sandbox: {reason}") from None
        if watch.updates:
            watch.updates = []
        try:
            reply = sandbox.exchange(timeout, name)
        except Unreadable as error:
            self.stop()  # What it had changed is lost with the reply.
            raise SandboxError(
                f"the result of {name()} cannot be unpickled in the caller: {error}"
            ) from error.__cause__
        if reply[0] == UNREADABLE:
            raise _OutOfStep(reply[1])
        return reply
