"""Ctrl-C may come at any line. Whichever it is, later calls give the right answers."""

import ctypes
import functools
import itertools
import operator
import os
import signal
import sys
import threading

import faults
import numpy as np
import psutil
import pytest
from processes import wait_until
from sandbox_support import LARGE

import isolate

HOME = os.path.dirname(isolate.__file__)


def interrupt_at(line, function):
    """Calls `function`, with a real SIGINT when isolate comes to its `line`-th line. Returns whether it came so far."""
    lines, caller, sent = itertools.count(), os.getpid(), []

    def trace(frame, event, argument):
        if os.getpid() != caller or not frame.f_code.co_filename.startswith(HOME):
            return None
        # Python never takes a signal between the last line of a `with` or a `try` and the first of its clean-up.
        if event in ("call", "return") and next(lines) == line:
            sent.append(True)
            signal.raise_signal(signal.SIGINT)
        return trace

    before, handler = sys.gettrace(), signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.settrace(trace)
    try:
        function()
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(before)
        signal.signal(signal.SIGINT, handler)
    return bool(sent)


class Adder:
    offset = 0

    @isolate.sandboxed(max_calls=98765)
    def add(self, array):
        return array + self.offset, os.getpid()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupt_anywhere_in_a_call_leaves_no_stale_argument_state_or_result():
    adder = Adder()
    for line in itertools.count():
        adder.offset = line
        got, _ = adder.add(np.full(LARGE // 10, 0.25))
        assert set(got) == {line + 0.25}
        del got
        adder.offset = -line - 1
        was_interrupted = interrupt_at(line, lambda: adder.add(np.full(LARGE // 10, 0.5)))
        assert set(adder.add(np.full(LARGE // 10, 0.75))[0]) == {-line - 0.25}
        if not was_interrupted:
            break
    assert line > 20


def test_an_interrupt_ends_a_stuck_sandbox_and_the_next_call_works(tmp_path):
    @isolate.sandboxed
    def work(stuck):
        if stuck:
            (tmp_path / str(os.getpid())).touch()
            faults.library(hold_gil=True).spin()
        return "done"

    def press():
        wait_until(lambda: any(tmp_path.iterdir()))
        os.kill(os.getpid(), signal.SIGINT)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=press).start()
    with pytest.raises(KeyboardInterrupt):
        work(True)
    signal.signal(signal.SIGINT, handler)
    assert not psutil.pid_exists(int(next(tmp_path.iterdir()).name))
    assert work(False) == "done"


def test_an_interrupt_that_comes_as_a_result_is_freed_is_not_swallowed():
    adder = Adder()
    held = [adder.add(np.ones(LARGE))]
    # No bytecode runs between the two steps, as when torch.stack() is the last to use a list of samples.
    steps = [functools.partial(getattr(ctypes.CDLL(None), "raise"), int(signal.SIGINT)), held.clear]
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            list(map(operator.methodcaller("__call__"), steps))
            wait_until(lambda: not held)
    finally:
        signal.signal(signal.SIGINT, handler)
