"""The caller's handle on one sandbox process."""

from __future__ import annotations

import atexit
import contextlib
import fcntl
import multiprocessing.util
import os
import signal
import sys
import threading
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

from isolate import _atfork
from isolate._diagnosis.autopsy import examine_exit, examine_stuck
from isolate._diagnosis.blackbox import BlackBox
from isolate._diagnosis.failure import Cause, Incident
from isolate._diagnosis.text import last_lines
from isolate._errors import SandboxError
from isolate._files import nameless_file
from isolate._process import exceptions, forking, output, spawn
from isolate._process.child import EXIT_SECONDS, Child, reap_the_dying
from isolate._process.descriptors import close_private, open_private
from isolate._process.protocol import OVER_MEMORY, RAISED, REQUESTS, RETURNED, UNREADABLE, Handler, Launch
from isolate._process.script import importable_script
from isolate._process.server import Ends, Server, dumps_core, survived_signals
from isolate._process.watchdog import TICK, Watchdog
from isolate._transport.blocks import Garbled
from isolate._transport.channel import EVENT, Channel, Packet, Unreadable, socket_pair
from isolate._transport.codec import Side
from isolate._transport.limits import limit_behind

#: A reply's status, value and changes.
Reply = tuple[int, Any, Any]


class Died(Exception):
    """The sandbox is gone, and cleaned up."""

    def __init__(self, incident: Incident, began: bool, thread_error: BaseException | None) -> None:
        self.incident = incident
        #: Whether it had taken up the request. If not, no sample had a part in this.
        self.began = began
        #: The exception that had ended one of its threads.
        self.thread_error = thread_error


class Sandbox:
    """It answers requests in order. In a fresh one, `make_handler` arrives by pickle."""

    #: False once the process is gone, and in a fork of its caller.
    is_open = False

    def __init__(self, launch: Launch, make_handler: Callable[[], Handler], is_fresh: bool) -> None:
        self.is_fresh = is_fresh
        self.ready = False
        self.needs_renewal = False
        self.sent = self.answered = 0
        self._launch = launch
        self._owner = os.getpid()
        self._thread = weakref.ref(threading.current_thread())
        self._serves_daemon = threading.current_thread().daemon
        self._stopping = threading.Lock()
        self._output_size = 0
        self._tail = b""
        self._exit_stack: tuple[str, ...] = ()
        self._thread_error: BaseException | None = None
        self._thread_died_after = -1
        # A Ctrl-C in the middle would lose the child's id, and leave a zombie.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
        try:
            signal.pthread_sigmask(signal.SIG_BLOCK, forking.JOB_SIGNALS)
            self._start(make_handler)
        except OSError as error:
            if not (limit := limit_behind(error)):
                raise
            raise SandboxError(f"a sandbox cannot start: {limit}") from error
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        _stop_at_exit(self)
        reap_the_dying()

    def _start(self, make_handler: Callable[[], Handler]) -> None:
        with contextlib.ExitStack() as always, contextlib.ExitStack() as on_failure:
            self._spools = []
            for stream in (lambda: sys.stdout, lambda: sys.stderr):
                (spool,) = open_private(lambda: [nameless_file("output")])
                on_failure.callback(close_private, spool)
                fcntl.fcntl(spool, fcntl.F_SETFL, os.O_APPEND)
                self._spools.append(output.Spool(spool, stream))
            socket, their_socket = open_private(lambda: socket_pair(TICK))
            on_failure.callback(close_private, socket)
            always.callback(close_private, their_socket)
            # We keep their end open too, so that closing ours kills the sandbox's group even once its leader is dead.
            their_lifeline, lifeline = open_private(os.pipe)
            self._lifeline = lifeline, their_lifeline
            on_failure.callback(close_private, *self._lifeline)
            self.box = box = BlackBox()
            on_failure.callback(box.close)
            ends = Ends(their_socket, their_lifeline, *(spool.descriptor for spool in self._spools))
            if self.is_fresh:
                script = importable_script()
                self.channel = Channel(socket, Side(is_caller=True, forked=False, main_names=script.names))
                pid = spawn.spawn(self._launch, script, ends, box, make_handler)
            else:
                side, launch, survived = Side(is_caller=False, forked=True), self._launch, survived_signals()
                self.channel = Channel(socket, Side(is_caller=True, forked=True))
                us = self._owner
                pid = forking.fork(lambda: Server(ends, box, side, launch, survived).serve(make_handler(), us), ends)
            self._child = Child(pid)
            self.is_open = True
            on_failure.pop_all()

    @property
    def pid(self) -> int:
        return self._child.server

    def __del__(self) -> None:
        self.stop()

    def exchange(self, timeout: float | None, name: Callable[[], str]) -> Reply:
        """Sends the request that is staged on the channel, and waits for its reply. Raises Died or Unreadable."""
        self.post()
        receive = self.channel.receive
        watchdog = None
        while True:
            try:
                packet = receive()
            except EOFError:
                self._after_the_end()
            if packet and (reply := self.accept(packet)):
                return reply
            # Also after an event: a stream of log records must not keep the clock from running.
            watchdog = watchdog or Watchdog(self.box.progress, timeout, name, waited=0.0 if packet else TICK)
            self.check(watchdog)

    def post(self, tick: Callable[[], None] | None = None) -> None:
        """Sends the staged request. If the sandbox is gone, that shows when its reply is awaited."""
        self.sent += 1
        try:
            self.channel.send(tick)
        except EOFError:
            return

    def read(self) -> Reply | None:
        """Takes one packet from a channel that is readable."""
        try:
            packet = self.channel.receive()
        except EOFError:
            self._after_the_end()
        return self.accept(packet) if packet else None

    def accept(self, packet: Packet) -> Reply | None:
        try:
            if packet[0] == EVENT:
                self._on_event(packet)
                return None
            message = self.channel.open(packet)
            if type(message) is not tuple or len(message) != 5 or self.answered == self.sent:
                raise Garbled("it sent something that is no reply")
            if message[0] != RETURNED and not _is_refusal(*message[:2]):
                raise Garbled("its reply made no sense")
        except Garbled as error:
            self._give_up("garbled", str(error))
        except Unreadable:
            self.answered += 1
            raise
        self.answered += 1
        status, value, changes, output_size, self.needs_renewal = message
        if output_size != self._output_size:
            self._output_size = output_size
            self._forward_output()
        self._tail = b""
        return status, value, changes

    def check(self, watchdog: Watchdog) -> None:
        """Call it while waiting. Raises Died if the sandbox has ended, or had to be ended."""
        self._forward_output()
        if self._child.has_ended():
            if not self.channel.is_readable():  # A child of the sandbox may hold the channel open.
                self._after_the_end()
            return
        if verdict := watchdog.verdict(self.pid, self.ready, self._thread_error is not None):
            self._give_up(*verdict)

    def hang_up(self) -> None:
        """Has the process flush its files and leave, once it has answered the request that it is in."""
        if self.is_open and self._owner == os.getpid():
            close_private(self.channel.descriptor)
            self.channel.descriptor = -1

    def stop(self, grace: float = 0.0) -> None:
        """Ends the process and waits for it. A busy one is killed after `grace` seconds."""
        if self.is_open and self._serves_daemon and sys.is_finalizing():
            return  # It dies with the lifeline. A wait here would wake daemon threads, which torch's code aborts on.
        # Its thread's end, its dataset's and the program's can all come at once.
        if not self.is_open or self._owner != os.getpid() or not self._stopping.acquire(blocking=False):
            return
        try:
            self.hang_up()
            self._child.await_exit(EXIT_SECONDS if self.sent == self.answered else grace)
        finally:
            self._child.kill()
            self._forward_output()
            self._close()

    def _on_event(self, packet: Packet) -> None:
        try:
            event = self.channel.open(packet)
        except Unreadable:  # as for a warning of a class that only the sandbox has
            return
        match event:
            case ("ready", int(pid)):
                self.ready = True
                self._child.is_served_by(pid)
            case ("exit", list(frames)):
                self._exit_stack = tuple(map(str, frames))
            case ("thread", packed) if exceptions.is_packed(packed):
                if self._thread_error is None or self._thread_died_after != self.answered:
                    self._thread_error, self._thread_died_after = exceptions.unpack(packed), self.answered
            case ("warning", str(text), type() as category, str(filename), int(line)):
                self._forward_output()
                output.show_warning(text, category, filename, line)
            case ("log", {"name": str(), "levelno": int()} as fields, bool(handled)):
                self._forward_output()
                output.show_record(fields, handled)
            case _:
                raise Garbled("it told of an event that made no sense")

    def _forward_output(self) -> None:
        for spool in self._spools:
            self._tail = (self._tail + spool.forward())[-8192:]

    def _after_the_end(self) -> NoReturn:
        if self.box.tells_of_an_ending() and not self._child.has_ended() and not dumps_core():
            self._child.reap_later()
        elif not self._child.await_exit():
            self._give_up("garbled", "it closed its channel")
        self._forward_output()
        incident = examine_exit(self.box, self._child.status, self._tail)
        if self._launch.max_memory and self.box.progress[OVER_MEMORY] == 1:
            detail = f"it grew by more than twice max_memory={self._launch.max_memory:,} bytes"
            incident = replace(incident, cause="memory", detail=detail, signal=None, hint=None, heap_corruption=False)
        if self._exit_stack:
            incident = replace(incident, python_stack=self._exit_stack, site=f"exit {self._exit_stack[0]}")
        self._report(incident)

    def _give_up(self, cause: Cause, detail: str) -> NoReturn:
        self._forward_output()
        try:
            if cause == "garbled":
                incident = Incident(cause=cause, detail=detail, note=self.box.note(), output=last_lines(self._tail))
            else:
                incident = examine_stuck(self.box, self.pid, cause, detail, self._tail)
        finally:
            self._child.kill()
        self._report(incident)

    def _report(self, incident: Incident) -> NoReturn:
        #: The black box's progress, as the sandbox left it.
        self.last_progress = self.box.progress.tolist()
        self._close()
        # A queue may hide a thread's death for many calls. A sample that is merely slow has nothing to do with it.
        explains = incident.cause == "deadlock" or self._thread_died_after == self.answered
        began = self.ready and self.last_progress[REQUESTS] != self.answered
        raise Died(incident, began, self._thread_error if explains else None)

    def _close(self) -> None:
        self.is_open = False
        close_private(self.channel.descriptor, *self._lifeline, *(spool.descriptor for spool in self._spools))
        self.channel.close()
        self.box.close()


def _is_refusal(status: Any, value: Any) -> bool:
    return exceptions.is_packed(value) if status == RAISED else status == UNREADABLE and type(value) is str


_running: weakref.WeakSet[Sandbox] = weakref.WeakSet()
_hooked_in = 0


def _stop_at_exit(sandbox: Sandbox) -> None:
    global _hooked_in
    _running.add(sandbox)
    if _hooked_in != os.getpid():
        _hooked_in = os.getpid()
        atexit.register(stop_idle)
        multiprocessing.util.Finalize(None, stop_idle, exitpriority=0)  # Workers skip atexit.


def stop_idle() -> None:
    """A daemon thread may call at any moment, so its sandbox is left to die when the lifeline closes."""
    for sandbox in list(_running):
        thread = sandbox._thread()
        in_use = thread and thread.daemon and thread.is_alive() and thread is not threading.current_thread()
        if sandbox.sent == sandbox.answered and not in_use:
            sandbox.stop()
    reap_the_dying()


def _close_boxes_in_child() -> None:
    for sandbox in list(_running):
        if sandbox.is_open:
            sandbox.is_open = False
            sandbox.box.close()
    _running.clear()


_atfork.register("sandboxes", after_in_child=_close_boxes_in_child)
