"""The caller's handle on one sandbox process."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from isolate import _atfork
from isolate._diagnosis import procfs
from isolate._diagnosis.blackbox import BlackBox
from isolate._diagnosis.examine import examine_exit, examine_stuck
from isolate._diagnosis.facts import Cause, Incident
from isolate._diagnosis.text import last_lines
from isolate._errors import SandboxError
from isolate._native import lib
from isolate._process import connections, exceptions, forking, output, spawn
from isolate._process.child import EXIT_SECONDS, Child, reap_the_dying
from isolate._process.clock import OwnClock
from isolate._process.descriptors import close_private, open_private
from isolate._process.exiting import OwnedProcess
from isolate._process.forwarding import Forwarder
from isolate._process.inheritance import Inheritance
from isolate._process.outcomes import (
    Died,
    Ending,
    Logged,
    Outcome,
    Raised,
    ReplyUnreadable,
    RequestUnreadable,
    Returned,
    SharedDescriptor,
    Stalled,
)
from isolate._process.protocol import (
    OVER_MEMORY,
    POSITION,
    RAISED,
    REQUESTS,
    RETURNED,
    SHARED,
    SHARED_INODE,
    STAGE,
    UNREADABLE,
    UNSAFE_IMPORT,
    Handler,
    Launch,
)
from isolate._process.script import Script, importable_script
from isolate._process.server import Ends, dumps_core, serve_fork, survived_signals
from isolate._process.template import Template
from isolate._process.watchdog import TICK, Limits, Watchdog
from isolate._transport.blocks import Garbled
from isolate._transport.channel import EVENT, LOG, Channel, Packet, has_data, socket_pair
from isolate._transport.codec import Side, Unreadable
from isolate._transport.limits import limit_behind
from isolate._transport.reply_log import LogReader


class Sandbox(OwnedProcess):
    """A process that answers requests in order: `stage()` one, and then `exchange()`, or `send()` and `receive()`.

    It is a fresh interpreter, to which `make_handler` is pickled; or a fork of `template`; or a fork of this process.
    With no `make_handler`, the template is asked for the fork and not waited for.
    A fork may use the inherited descriptors whose inodes are `lent`. `on_end` is called when it has gone.
    A fresh interpreter that `is_uninvited` does not let its import of the script destroy a file.
    """

    #: False once the process is gone, and in a fork of its caller.
    is_open = False

    def __init__(
        self,
        launch: Launch,
        make_handler: Callable[[], Handler] | None,
        is_fresh: bool,
        template: Template | None = None,
        lent: Collection[int] = (),
        on_end: Callable[[Ending], object] = bool,
        is_uninvited: bool = False,
    ) -> None:
        self.is_fresh = is_fresh
        #: Whether the sandbox has said that it has reached max_calls or max_memory.
        self.needs_renewal = False
        #: That of the latest request, if it has taken more than a moment.
        self.watchdog: Watchdog | None = None
        #: The most time that any piece of work has had here.
        self.longest_seconds = 0.0
        self._lent, self._on_end, self._is_uninvited = lent, on_end, is_uninvited
        self._is_ready = False
        #: Whether the caller has waited for it to leave.
        self._has_had_time = False
        self._sent = self._answered = 0
        self._launch = launch
        self._thread = threading.get_ident()
        self._stopping = threading.Lock()
        self._output_mark = 0
        self._log: LogReader | None = None
        self._exit_stack: tuple[str, ...] = ()
        self._thread_error: Raised | None = None
        self._thread_died_after = -1
        #: The ids of the threads that were there when one died.
        self._bystanders: frozenset[int] = frozenset()
        # A Ctrl-C in the middle would lose the child's id, and leave a zombie.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
        try:
            signal.pthread_sigmask(signal.SIG_BLOCK, forking.JOB_SIGNALS)
            self._start(make_handler, None if is_fresh else template)
        except OSError as error:
            if not (limit := limit_behind(error)):
                raise
            raise SandboxError(f"a sandbox cannot start: {limit}") from error
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        reap_the_dying(waits=make_handler is not None)

    def _start(self, make_handler: Callable[[], Handler] | None, template: Template | None) -> None:
        if template and make_handler:
            template.start()
        with contextlib.ExitStack() as always, contextlib.ExitStack() as on_failure:
            self._output = Forwarder()
            on_failure.callback(self._output.close)
            always.callback(close_private, *self._output.writers)
            socket, their_socket = open_private(lambda: socket_pair(TICK))
            on_failure.callback(close_private, socket)
            always.callback(close_private, their_socket)
            # We keep their end open too, so that closing ours kills the sandbox's group even once its leader is dead.
            their_lifeline, lifeline = open_private(os.pipe)
            self._lifeline = lifeline, their_lifeline
            on_failure.callback(close_private, *self._lifeline)
            self._box = box = BlackBox()
            on_failure.callback(box.close)
            ends = Ends(their_socket, their_lifeline, *self._output.ends)
            if make_handler is None:
                assert template
                self.side, self._child = Side(is_caller=True, forked=True), template.order(ends, box, ())
            elif self.is_fresh:
                script = Script() if self._is_uninvited and _is_import_unsafe else importable_script()
                self.side = Side(is_caller=True, forked=False, main_names=script.names)
                self._child = Child(spawn.spawn(self._launch, script, ends, box, make_handler, self._is_uninvited))
            else:
                self.side = Side(is_caller=True, forked=True)
                self._child = (template and template.fork(ends, box, self._lent)) or self._fork(make_handler, ends)
            self.channel = Channel(socket, self.side)
            #: Encodes the next request. If that raises, the sandbox is as it was.
            self.stage = self.channel.stage
            self._has_started()
            _open.add(self)
            self.is_open = True
            on_failure.pop_all()

    def _fork(self, make_handler: Callable[[], Handler], ends: Ends) -> Child:
        inherited = survived_signals(), Inheritance(witness=ends.lifeline)
        serve = functools.partial(serve_fork, self._launch, make_handler, *inherited, ends, self._box, self._lent)
        return Child(forking.fork(serve, ends, steps_down="numba.np.ufunc.omppool" in sys.modules))

    def listen(self) -> int:
        """A descriptor that is readable when `receive()` has something to take in, for this thread to wait on."""
        self._thread = threading.get_ident()
        return self.channel.descriptor

    @property
    def child(self) -> Child:
        return self._child

    @property
    def is_idle(self) -> bool:
        return self._sent == self._answered

    @property
    def progress(self) -> memoryview:
        """The black box's counters, which the sandbox writes as it works."""
        return self._box.progress

    def exchange(self, limits: Callable[[], Limits], began: float | None = None) -> Outcome:
        """Sends the staged request, and waits for what comes of it. A quick call never asks for its limits.

        With the time when it `began`, the request has been sent already.
        """
        self.watchdog = None
        if began is None:
            self.send()
            began = time.monotonic()
        if (self.channel.unread or time.monotonic() - began < TICK) and (outcome := self.receive()):
            return outcome
        self.watchdog = Watchdog(self.progress, limits(), waited=time.monotonic() - began)
        return self.wait()

    def latest_logged(self) -> float:
        """When the present call of a series has begun. The log is read at each tick, so that is not long ago."""
        now = time.monotonic()
        return min(now, max(now - 2 * TICK, self._log.time)) if self._log else now

    def quiet_ending(self) -> tuple[Any, ...]:
        """The last fields of the next reply, if that has nothing but a value. This thread will wait for it."""
        self._thread = threading.get_ident()
        return None, self._output_mark, False, self._answered + 1

    def note_exchange(self, is_answered: bool, packet: Any) -> None:
        """For a request that has been sent without `send()`. Unless it is answered, `packet` is what has come."""
        self._sent += 1
        self._answered += is_answered
        self.channel.unread = None if is_answered else packet

    def wait(self) -> Outcome:
        assert self.watchdog
        while not (outcome := self.check(self.watchdog) or self.receive()):
            pass
        return outcome

    def resume(self) -> None:
        """After Stalled."""
        self._child.send_signal(signal.SIGCONT)

    def await_progress(self, seconds: float) -> Outcome | bool:
        """Resumes it. Returns what has come of its request within that time, or else whether it has moved on."""
        before, clock, last = tuple(self.progress[STAGE : POSITION + 1]), OwnClock(is_first=False), time.monotonic()
        self.resume()
        while clock.seconds < seconds:
            if outcome := self.receive():
                return outcome
            if tuple(self.progress[STAGE : POSITION + 1]) != before:
                return True
            clock.advance(self._child.server, (now := time.monotonic()) - last)
            last = now
        return False

    def send(self, while_blocked: Callable[[], None] | None = None) -> None:
        """Sends the staged request. If the sandbox is gone, that shows when its reply is awaited."""
        self._sent += 1
        self._thread = threading.get_ident()
        try:
            self.channel.send(while_blocked)
        except EOFError:
            return

    def has_connections(self) -> bool:
        return procfs.has_tcp_connections(self._child.server)

    def is_readable(self) -> bool:
        return self.channel.is_readable()

    def receive(self) -> Outcome | None:
        """Takes in one packet, waiting a tick at most. None if there was none, or if it only told of an event."""
        try:
            packet = self.channel.receive()
        except EOFError:
            return self._take_in(None) or self._examine_death()
        return self._take_in(packet)

    def _take_in(self, packet: Packet | None) -> Outcome | None:
        """What is in the log has come before the packet."""
        channel = self.channel
        try:
            if self._log:
                channel.unread, packet = packet, None
                if taken := self._log.take(self._answered + 1):
                    self._sent += len(taken[0])
                    self._answered += len(taken[0])
                    return tuple.__new__(Logged, taken)
                packet, channel.unread = channel.unread, None
            if packet is None:
                return None
            message = channel.open(packet)
            if packet[0] == EVENT:
                self._on_event(message)
                return None
            if packet[0] == LOG:
                self._log = message
                return self.receive()
            self._log = self._log and self._log.for_next_series()
            is_reply = type(message) is tuple and len(message) == 6 and self._answered != self._sent
            if not (is_reply and type(message[5]) is int and message[5] == self._answered + 1):
                raise Garbled("it sent something that is no reply")
            status, value, changes, output_mark, self.needs_renewal, _ = message
            if status != RETURNED and not _is_refusal(status, value):
                raise Garbled("its reply made no sense")
            if output_mark != self._output_mark:
                self._output_mark = output_mark
                self._output.forward(self._on_event)
        except Garbled as error:
            return self._kill("garbled", str(error))
        except Unreadable as error:
            if packet and packet[0] == EVENT:
                return None
            self._answered += 1
            return ReplyUnreadable(str(error), Raised(error.__cause__) if error.__cause__ else None)
        self._answered += 1
        self._output.tail = b""
        if status == RETURNED:
            return tuple.__new__(Returned, (value, changes))  # without the frame of its constructor
        return exceptions.unpack(value, changes) if status == RAISED else RequestUnreadable(value)

    def check(self, watchdog: Watchdog) -> Outcome | None:
        """Call it while waiting, to learn whether the sandbox has ended, or had to be ended or suspended."""
        if death := self.show_output():
            return death
        if self._child.has_ended():  # A child of the sandbox may hold the channel open.
            return None if self.is_readable() else self._take_in(None) or self._examine_death()
        verdict = watchdog.verdict(self._child.server, self._is_ready, self._bystanders)
        self.longest_seconds = max(self.longest_seconds, watchdog.work_seconds)
        if isinstance(verdict, Stalled):
            self._child.send_signal(signal.SIGSTOP)
            return verdict
        return self._kill(*verdict) if verdict else None

    def show_output(self) -> Died | None:
        """For a tick at most: a stream of log records must not keep the watchdog's clock from running."""
        try:
            self._output.forward(self._on_event, TICK)
        except Garbled as error:
            return self._kill("garbled", str(error))
        return None

    def is_in_use(self) -> bool:
        """At the exit, any other thread that still runs is a daemon thread."""
        return self._thread != threading.get_ident() and self._thread in sys._current_frames()

    def hang_up(self) -> None:
        """Has the process leave, once it has finished the request that it is in and its threads have ended."""
        if self.is_open and self._may_stop():
            close_private(self.channel.descriptor)
            self.channel.descriptor = -1

    def await_leaving(self, grace: float) -> None:
        seconds = EXIT_SECONDS if self.is_idle or self._lent else grace
        is_wanted = self._sent or not self.is_fresh  # An interpreter may take seconds to find that it is not wanted.
        if seconds > 0 and is_wanted and self.is_open and self._may_stop() and not self._has_had_time:
            self._has_had_time = True
            self._child.await_exit(seconds)

    def stop(self, grace: float = 0.0) -> None:
        # The end of its thread, of its dataset and of the program can all come at once.
        if not (self.is_open and self._may_stop() and self._stopping.acquire(blocking=False)):
            return
        try:
            self.hang_up()
            self.await_leaving(grace)
            if self._has_had_time:
                self._child.terminate()
        finally:
            self._child.kill()
            try:
                self._output.forward_last(self._on_event)
            finally:
                self._release("killed" if self._child.status else "left")

    def _on_event(self, event: Any) -> None:
        match event:
            case ("ready", int(pid)):
                self._is_ready = True
                self._child.is_served_by(pid)
            case ("exit", list(frames)):
                self._exit_stack = tuple(map(str, frames))
            case ("thread", packed) if exceptions.is_packed(packed):
                if self._thread_error is None or self._thread_died_after != self._answered:
                    self._thread_error, self._thread_died_after = exceptions.unpack(packed), self._answered
                    self._bystanders = frozenset(task.id for task in procfs.tasks(self._child.server))
            case ("warning", str(text), type() as category, str(filename), int(line)):
                output.show_warning(text, category, filename, line)
            case ("log", {"name": str(), "levelno": int()} as fields, bool(handled)):
                output.show_record(fields, handled)
            case _:
                raise Garbled("it told of an event that made no sense")

    def _examine_death(self) -> Died:
        if self._box.has_recorded_ending() and not self._child.has_ended() and not dumps_core():
            self._child.reap_later()
        elif not self._child.await_exit():
            return self._kill("garbled", "it closed its channel")
        self._output.forward_last(self._on_event)
        incident = examine_exit(self._box, self._child.status, self._output.tail, self._output.size)
        if self._launch.max_memory and self.progress[OVER_MEMORY] == 1:
            detail = f"it grew by more than twice max_memory={self._launch.max_memory:,} bytes"
            incident = replace(incident, cause="memory", detail=detail, signal=None, hint=None, heap_corruption=False)
        if self._exit_stack:
            incident = replace(incident, python_stack=self._exit_stack, site=f"exit {self._exit_stack[0]}")
        return self._died(incident)

    def _kill(self, cause: Cause, detail: str) -> Died:
        box = self._box
        try:
            self._output.forward_last(self._on_event)
            printed = self._output.tail
            if cause == "garbled":
                incident = Incident(cause=cause, detail=detail, note=box.note(), output=last_lines(printed))
            else:
                incident = examine_stuck(box, self._child.server, cause, detail, printed)
        finally:
            self._child.kill()
        return self._died(incident)

    def _died(self, incident: Incident) -> Died:
        progress = tuple(self.progress)
        global _is_import_unsafe
        _is_import_unsafe |= incident.exit_code == UNSAFE_IMPORT and not self._is_ready
        is_shared = 0 <= (number := progress[SHARED] - lib.ISOLATE_SHARED) < 2**31
        self._release("left" if is_shared else "crashed" if incident.cause in ("signal", "exit") else "killed")
        # A queue may hide a thread's death for many calls. A sample that is merely slow has nothing to do with it.
        is_recent = self._thread_died_after == self._answered
        explains = incident.cause == "deadlock" or (incident.cause == "timeout" and is_recent)
        began = self._is_ready and progress[REQUESTS] != self._answered
        shared, inode = None, progress[SHARED_INODE] % 2**64
        if is_shared:
            shared = SharedDescriptor(number, inode, connections.describe(number, inode), has_data(number))
        return Died(incident, began, self._thread_error if explains else None, progress, shared)

    def _release(self, ending: Ending) -> None:
        self.is_open, self._log = False, None
        self._on_end(ending)
        close_private(self.channel.descriptor, *self._lifeline)
        self._output.close()
        self.channel.close()
        self._box.close()

    @staticmethod
    def _forget_in_child() -> None:
        for sandbox in list(_open):
            sandbox.is_open = False
            sandbox._box.close()
        _open.clear()


def _is_refusal(status: Any, value: Any) -> bool:
    return exceptions.is_packed(value) if status == RAISED else status == UNREADABLE and type(value) is str


#: Once it is, classes go by value to the interpreters that the user has not asked for.
_is_import_unsafe = False
_open: weakref.WeakSet[Sandbox] = weakref.WeakSet()

_atfork.register("sandboxes", after_in_child=Sandbox._forget_in_child)
