"""The sandbox's side: it sets its process up, and then answers one request at a time."""

from __future__ import annotations

import contextlib
import fcntl
import os
import pickle
import select
import signal
import sys
import traceback
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple, NoReturn

from isolate._diagnosis.blackbox import BlackBox
from isolate._errors import SandboxError
from isolate._native import address_of, checked, lib
from isolate._process import exceptions, files, gradients, leaving, output
from isolate._process.descriptors import open_private
from isolate._process.events import EventWriter
from isolate._process.forking import JOB_SIGNALS
from isolate._process.inheritance import THOROUGH_CHECKS, Inheritance
from isolate._process.protocol import (
    ANSWER,
    ORPHANED,
    OVER_MEMORY,
    QUESTION,
    RAISED,
    REQUESTS,
    RETURNED,
    SHARED,
    UNREADABLE,
    Handler,
    Launch,
)
from isolate._process.series import QuickLoop
from isolate._process.spool import SpoolEnds
from isolate._standard import resource
from isolate._transport import classes
from isolate._transport.blocks import Garbled
from isolate._transport.channel import Channel
from isolate._transport.codec import Encoder, Side, Unreadable, explain
from isolate._transport.reply_log import LogWriter

#: The status of a reply that goes into the log.
_LOGGED = -1

#: Set in a sandbox.
current: Server | None = None


class Ends(NamedTuple):
    """The sandbox's descriptors."""

    channel: int
    lifeline: int
    # Two SpoolEnds, laid flat.
    stdout: int
    stdout_reader: int
    stdout_writer: int
    stderr: int
    stderr_reader: int
    stderr_writer: int
    events: int


def survived_signals() -> list[int]:
    """The job's signals that the caller handles or ignores. Its sandboxes must live through those too."""
    return [number for number in JOB_SIGNALS if signal.getsignal(number) not in (signal.SIG_DFL, None)]


def dumps_core() -> bool:
    """Only on request: each dump takes seconds, and the size of the trainer."""
    return bool(os.environ.get("ISOLATE_CORE_DUMPS"))


def serve_fork(
    launch: Launch,
    make_handler: Callable[[], Handler],
    survived: Iterable[int],
    inheritance: Inheritance,
    ends: Ends,
    box: BlackBox,
    lent: Collection[int],
) -> NoReturn:
    """The life of a forked sandbox. `lent` are the inodes of the inherited descriptors that it may use."""
    leaving.disown_inherited()
    inheritance.take_over([*ends, box.fd], lent, address_of(box.progress) + 8 * SHARED)
    server = Server(ends, box, Side(is_caller=False, forked=True), launch, survived)
    server.serve(make_handler(), inheritance)


class Server:
    def __init__(self, ends: Ends, box: BlackBox, side: Side, launch: Launch, survived: Iterable[int]) -> None:
        global current
        current = self
        self.box = box
        #: Files of the caller's that the work here may write to.
        self.inherited_files: list[Any] = []
        #: Samples served, which `max_calls` limits.
        self.calls = 0
        #: Whether the caller may send a gradient back through the present request's result.
        self.gives_sample = False
        #: The rest of a series, last first, for the handler's `answer_next`. A reply that needs the caller ends it.
        self.following: list[Any] = []
        #: Whether each call may be the last before a renewal.
        self.is_limited = launch.max_calls is not None or launch.max_memory is not None
        self.launch = launch
        #: The number of the latest request, and the mark of the output and events in the latest reply.
        self._number = self._mark = 0
        self._memory_at_start: int | None = None
        open_private(lambda: ends)
        _die_with(ends.lifeline)
        # A child that returns instead of leaving would answer too, and its reply would pass for the next sample.
        checked(lib.isolate_withhold_from_forks(ends.channel, ends.lifeline))
        self.channel = Channel(ends.channel, side)
        self._log = LogWriter(side, self.channel.outbox, self.channel.announce_log)
        self._events = EventWriter(ends.events, (ends.stdout, ends.stderr), side)
        output.divert(SpoolEnds(*ends[2:5]), SpoolEnds(*ends[5:8]), self._events)
        classes.forget_caller()
        self._survived = list(survived)
        _reset_signals(self._survived)
        _spare_the_trainer()
        for name, value in launch.env:
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        lib.isolate_hang_up_when_ending(ends.channel)
        box.arm()
        checked(lib.isolate_answer_questions(QUESTION, address_of(box.progress) + 8 * ANSWER))

    def serve(self, handler: Handler, inheritance: Inheritance | None = None) -> NoReturn:
        watched = inheritance if inheritance and (inheritance.has_files or inheritance.has_connections) else None
        channel, progress, following = self.channel, self.box.progress, self.following
        output.divert_logging(self._events)
        if not channel.side.forked:  # It has imported the caller's script, which may have set the same handlers.
            _reset_signals(self._survived)
        self._quick_loop = QuickLoop(self.box, self._log, watched)
        modules = 0
        if watched:
            files.begin_watch(self.inherited_files)
        try:
            channel.send_event(("ready", os.getpid()))
            while True:
                if modules != len(sys.modules):  # A library may have brought handlers of its own.
                    modules = len(sys.modules)
                    self.box.arm()
                if following or (packet := channel.receive()):
                    progress[REQUESTS] = self._number = self._number + 1
                    if watched:
                        watched.before_call()
                    status = self._stage_reply(handler, packet)
                    if watched:
                        watched.after_call(status > RETURNED or self._number <= THOROUGH_CHECKS)
                    # The result's native objects are gone by now. If freeing them crashes, this sample is the one.
                    if status == _LOGGED:
                        self._log.commit(self._number)
                    else:
                        channel.send()
                        following.clear()
                        self._log.end_series()
                elif inheritance:
                    inheritance.follow_the_caller()
        except EOFError:
            leaving.leave_when_done(self.inherited_files)

    def run_following(self, plan_for: Callable[[Any], Any]) -> Any:
        """Makes one call of the series or more. It returns or raises for the last of those, which it leaves listed."""
        left = len(self.following)
        try:
            return self._quick_loop.run(self.following, plan_for, self._number, self._mark)
        finally:
            self._number += left - len(self.following)

    def start_counting_memory(self) -> None:
        """Call it when start-up is over."""
        limit = self.launch.max_memory
        if limit is not None and self._memory_at_start is None:
            if (memory := lib.isolate_private_memory()) < 0:
                raise SandboxError(f"max_memory= needs to read /proc/self/statm: {os.strerror(-memory)}")
            self._memory_at_start = memory
            flag = address_of(self.box.progress) + 8 * OVER_MEMORY
            checked(lib.isolate_guard_memory(memory + 2 * limit, flag))

    def needs_renewal(self) -> bool:
        max_calls, max_memory = self.launch.max_calls, self.launch.max_memory
        if max_calls is not None and self.calls >= max_calls:
            return True
        if max_memory is None or self._memory_at_start is None:
            return False
        return bool(lib.isolate_private_memory() - self._memory_at_start > max_memory)

    def _stage_reply(self, handler: Handler, packet: Any) -> int:
        channel, following = self.channel, self.following
        try:
            if following:
                status, value = RETURNED, handler.answer_next()  # type: ignore[attr-defined]
            else:
                request = channel.open(packet)  # It is held to the end, as the caller holds its arguments.
                status, value = RETURNED, handler.answer(request)
        except (Unreadable, Garbled) as error:
            status, value = UNREADABLE, str(error)
        except SystemExit as error:
            self._exit_as_asked(error)
        except BaseException as error:
            status, value = RAISED, exceptions.pack(error, channel.side, self.box.note())
        changes, mark = handler.changes(), lib.isolate_output_mark()
        needs_renewal = self.is_limited and self.needs_renewal()
        is_uneventful = following and status == RETURNED and mark == self._mark and not needs_renewal
        if is_uneventful and self._log.stage((value, changes), len(following)):
            return _LOGGED
        rest, self._mark = (changes, mark, needs_renewal, self._number), mark
        refusal: Exception | None = None
        try:
            channel.stage((status, value, *rest))
        except (MemoryError, OSError) as error:
            refusal = SandboxError(f"there is no room to send the result: {error}")
        except Exception as error:
            refusal = pickle.PicklingError(explain(value, "result", error, Encoder(channel.side).encode))
        if channel.leaves:
            del value
            refusal = gradients.refusal_for(channel.leaves) if self.gives_sample else None
            channel.leaves.clear()
        if refusal:
            channel.unstage()
            channel.stage((RAISED, exceptions.pack(refusal, channel.side), *rest))
        return status

    def _exit_as_asked(self, error: SystemExit) -> NoReturn:
        """sys.exit() ends the sandbox as it would any program. Its stack is unwound by now, so it is sent along."""
        frames = [
            f"{frame.filename}:{frame.lineno} in {frame.name}: {frame.line}".removesuffix(": ")
            for frame in reversed(traceback.extract_tb(error.__traceback__))
            if not frame.filename.startswith((os.path.dirname(os.path.dirname(__file__)) + os.sep, "<frozen"))
        ]
        self.channel.send_event(("exit", frames[:100]))
        if not isinstance(error.code, int | None):
            print(error.code, file=sys.stderr)
        code = error.code & 0xFF if isinstance(error.code, int) else int(error.code is not None)
        leaving.leave_now(code, self.inherited_files)


def _die_with(lifeline: int) -> None:
    """Has the kernel send SIGKILL when the pipe's other end closes, even to a sandbox that is stuck in C.

    It goes to the sandbox's own process group, and so also to the programs that a sample has started.
    """
    leads = lib.isolate_lead_group(ORPHANED) == 0
    with contextlib.suppress(OSError):
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid() if leads else os.getpid())
        fcntl.fcntl(lifeline, getattr(fcntl, "F_SETSIG", 10), signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    poller = select.poll()
    poller.register(lifeline)
    if poller.poll(0):
        os._exit(0)


def _reset_signals(survived: Iterable[int]) -> None:
    """The caller's handlers, which may save a checkpoint, must not run here too."""
    signal.set_wakeup_fd(-1)
    ignored: set[int] = {signal.SIGINT, *survived}
    for known in {*JOB_SIGNALS, signal.SIGCHLD, signal.SIGQUIT, signal.SIGCONT, signal.SIGWINCH}:
        signal.signal(known, signal.SIG_IGN if known in ignored else signal.SIG_DFL)
    for number in ignored:
        checked(lib.isolate_survive(number))
    for stop in (signal.SIGTTIN, signal.SIGTTOU):  # Its group is in the background, where a terminal would stop it.
        signal.signal(stop, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])


def _spare_the_trainer() -> None:
    """The OOM killer should take a sandbox first, and a crash should not stall the job with a core dump."""
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
        file.write("1000")
    if not dumps_core():
        resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
