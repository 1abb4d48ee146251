"""A fork of the trainer that does nothing but fork a loader's workers or a slot's spares, and reap them.

A fork runs every library's fork hooks. In mid-epoch another thread of the trainer may be computing, and OpenBLAS's hook
then hangs the trainer. A later fork would also give a successor a newer dataset than its siblings have. So a loader
forks the trainer once, when its workers start.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import select
import signal
import struct
import threading
from collections.abc import Callable, Collection

from isolate._diagnosis.blackbox import BlackBox
from isolate._native import packets
from isolate._process import forking
from isolate._process.child import Child
from isolate._process.descriptors import close_private, open_private
from isolate._process.exiting import OwnedProcess
from isolate._process.inheritance import Inheritance
from isolate._process.protocol import Handler, Launch
from isolate._process.server import Ends, serve_fork, survived_signals
from isolate._process.watchdog import TICK, Limits, Watchdog
from isolate._transport.channel import PLAIN, socket_pair

#: What the template tells the trainer: the number of a request, whether that child has started, and then its id (or
#: -errno) if it has just started, or else its wait status.
_NEWS = struct.Struct("q?i")
_IDLE_MILLISECONDS = 250

_ServeSandbox = Callable[[Ends, BlackBox, Collection[int]], None]


class Template(OwnedProcess):
    """Its sandboxes run `make_handler()`. They die with the template, which is started again if it has been killed."""

    _process: Child | None = None

    def __init__(self, launch: Launch, make_handler: Callable[[], Handler]) -> None:
        self._launch = launch
        self._make_handler = make_handler
        self._socket = -1
        #: By the number of the request for each.
        self._children: dict[int, _Grandchild] = {}
        self._requests = itertools.count()
        # Any thread may reap a dying child, and must not read the answer that another thread is waiting for.
        self._reading = threading.Lock()

    def start(self) -> None:
        """Does nothing if the template is running."""
        if self._process and not self._process.has_ended():
            return
        self.stop()
        ours, theirs = open_private(lambda: socket_pair(TICK))
        try:
            inheritance = Inheritance(witness=ours)
            serve = functools.partial(serve_fork, self._launch, self._make_handler, survived_signals(), inheritance)
            self._process = Child(forking.fork(lambda: _serve(theirs, serve, inheritance), [theirs]))
        except BaseException:
            close_private(ours)
            raise
        finally:
            close_private(theirs)
        self._socket = ours
        self._has_started()

    def fork(self, ends: Ends, box: BlackBox, lent: Collection[int]) -> Child | None:
        """None if the template has died or deadlocked, as it may in a library's fork hook."""
        try:
            child = self.order(ends, box, lent)
        except BrokenPipeError:
            return None
        return child if self.await_start(child) else None

    def order(self, ends: Ends, box: BlackBox, lent: Collection[int]) -> Child:
        """Does not wait for the fork. BrokenPipeError if the template is gone."""
        number = next(self._requests)
        request = " ".join(map(str, [number, *lent])).encode()
        with contextlib.suppress(EOFError):
            if self._process:
                self._children[number] = child = _Grandchild(self._process.server, self.collect)
                if packets.send(self._socket, PLAIN, request, (box.fd, *ends)):  # It has few to read, so there is room.
                    return child
        self.stop()
        raise BrokenPipeError

    def await_start(self, child: Child) -> bool:
        """False as for `fork`. OSError if the fork has failed."""
        watchdog = Watchdog(memoryview(bytearray(64)).cast("q"), Limits(str))
        with self._reading, contextlib.suppress(EOFError):
            while not child.server and self._process and not watchdog.verdict(self._process.server, False):
                self._read_news(TICK)
        if child.server < 0:
            raise OSError(-child.server, os.strerror(-child.server))
        if not child.server:
            self.stop()
        return bool(child.server)

    def collect(self) -> None:
        """Learns which children have ended."""
        if self._reading.acquire(blocking=False):
            try:
                self._read_news(0)
            except EOFError:
                self.stop()
            finally:
                self._reading.release()

    def is_in_use(self) -> bool:
        return bool(self._children)

    def hang_up(self) -> None:
        if self._may_stop():
            close_private(self._socket)
            self._socket = -1

    def stop(self, grace: float = 0.0) -> None:
        if self._may_stop() and (process := self._process):
            self._process = None
            self.hang_up()
            process.kill()
            while self._children:
                self._children.popitem()[1].note_ending(None)

    def _read_news(self, seconds: float) -> None:
        """Waits that long for the first news. EOFError if the template is gone."""
        if self._socket < 0:
            raise EOFError
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        while poller.poll(seconds * 1000) and (packet := packets.receive(self._socket, bytearray(_NEWS.size))):
            seconds = 0
            number, has_started, value = _NEWS.unpack(packet[1])
            if child := self._children.get(number):
                (child.note_start if has_started else child.note_ending)(value)
                if not has_started or value < 0:
                    self._children.pop(number, None)


class _Grandchild(Child):
    """Only its parent, the template, can wait for it. Its id is 0 until the template has told it."""

    def __init__(self, template: int, collect: Callable[[], None]) -> None:
        super().__init__(0)
        self._between = template
        self._collect = collect

    def note_start(self, pid: int) -> None:
        self._pid = self.server = pid
        if pid < 0:
            self.note_ending(None)

    def _poll(self) -> None:
        self._collect()


def _serve(socket: int, serve_sandbox: _ServeSandbox, inheritance: Inheritance) -> None:
    """The template's life. The trainer's signal handlers, which may save a checkpoint, must not run here."""
    handled = {number for number in signal.valid_signals() if callable(signal.getsignal(number))}
    signal.pthread_sigmask(signal.SIG_SETMASK, {*handled, *forking.JOB_SIGNALS} - {signal.SIGCHLD})
    inheritance.find_pipes()
    inheritance.reopen_read_only_files()
    woken, wake = open_private(lambda: os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC))
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda number, frame: None)
    poller = select.poll()
    for descriptor in (socket, woken):
        poller.register(descriptor, select.POLLIN)

    requests: dict[int, int] = {}

    with contextlib.suppress(EOFError):
        while True:
            ready = dict(poller.poll(_IDLE_MILLISECONDS))
            inheritance.follow_the_caller()
            if woken in ready:
                os.read(woken, 4096)
            with contextlib.suppress(ChildProcessError):
                while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                    if (number := requests.pop(ended[0], None)) is not None:
                        packets.send(socket, PLAIN, _NEWS.pack(number, False, ended[1]), ())
            if socket in ready and (packet := packets.receive(socket, bytearray(1 << 16))):
                request, *lent = map(int, packet[1].split())
                pid = _fork_sandbox(serve_sandbox, packet[2], lent)
                requests[pid] = request
                packets.send(socket, PLAIN, _NEWS.pack(requests[pid], True, pid), ())
    os._exit(0)


def _fork_sandbox(serve_sandbox: _ServeSandbox, descriptors: tuple[int, ...], lent: list[int]) -> int:
    try:
        box, *ends = descriptors
        return forking.fork(lambda: serve_sandbox(Ends(*ends), BlackBox(box), lent), keep=())
    except OSError as error:
        return -(error.errno or 1)
    finally:
        for descriptor in descriptors:
            os.close(descriptor)
