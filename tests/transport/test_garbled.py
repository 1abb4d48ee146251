"""A sandbox that scribbles, or sends nonsense, cannot crash or hang its caller or alter what was delivered."""

import contextlib
import os
import pickle
import socket

import faults
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from sandbox_support import LARGE, mappings

import isolate
from isolate._files import memory_file
from isolate._native import packets
from isolate._process import server
from isolate._transport.blocks import Garbled
from isolate._transport.channel import ENVELOPE, EVENT, PLAIN, Channel, socket_pair
from isolate._transport.codec import Side, Unreadable

seeded = settings(max_examples=300, derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)


@isolate.sandboxed(start="fork", retries=0)
def call(function, *args):
    return function(*args)


def filled(value):
    return np.full(LARGE, value, float)


def scribble(shared_only):
    """Shared memory first, since the process does not outlive the rest."""
    rows = [row for row in mappings() if row[2][1] == "w" and row[1] - row[0] < 1 << 28]
    ours = [row for row in rows if "isolate-" in row[4]]
    for start, end, *_ in ours if shared_only else ours + [row for row in rows if row[2][3] == "p"]:
        faults.library(hold_gil=True).scribble(start, end - start)


@pytest.mark.parametrize("shared_only", [True, False])
def test_scribbling_over_all_writable_memory_alters_no_result(shared_only):
    other = isolate.sandboxed(filled, max_calls=4321)
    held = [other(0), other(1)]
    scribbler = isolate.sandboxed(lambda function, *args: function(*args), start="fork", retries=0, timeout=20)
    held += [scribbler(filled, 2), scribbler(filled, 3), other(4)]
    scribbler(filled, -1)  # This block is idle again.
    argument = filled(5)
    with contextlib.nullcontext() if shared_only else pytest.raises(isolate.SandboxError):
        scribbler(lambda array: scribble(shared_only), argument)
    held += [argument, scribbler(filled, 6), other(7)]
    assert [set(array) for array in held] == [{value} for value in range(8)]


def test_a_scribbled_black_box_still_gives_a_report():
    with pytest.raises(isolate.CrashError):
        call(lambda: scribble(True) or os._exit(3))
    assert call(abs, -1) == 1


def test_a_late_write_to_a_delivered_block_crashes_the_writer_only():
    def write_late():
        for start, end, *_, name in mappings():
            if "isolate-block" in name:
                faults.library().scribble(start, end - start)

    held = call(filled, 1)
    with pytest.raises(isolate.CrashError, match="SIGSEGV"):
        call(write_late)
    assert set(held) == {1}


def send(kind, message):
    server.current.channel.post((kind, pickle.dumps(message), ()))


def write(data):
    os.write(server.current.channel.descriptor, data)


NONSENSE = {
    "stray text": lambda: write(b"a log line, to the wrong descriptor\n"),
    "one byte": lambda: write(b"x"),
    "too long": lambda: write(bytes(200_000)),
    "closed": lambda: os.close(server.current.channel.descriptor),
    "all closed": lambda: os.closerange(0, 10_000),
    "unknown kind": lambda: send(9, None),
    "no reply": lambda: send(PLAIN, "text"),
    "unknown status": lambda: send(PLAIN, (9, None, None, 0, False, server.current.box.progress[0])),
    "no exception": lambda: send(PLAIN, (1, 5, None, 0, False, server.current.box.progress[0])),
    "unknown block": lambda: send(ENVELOPE, (([], [], []), [(99, 0, 8)], b"")),
    "no event": lambda: send(EVENT, 5),
    "unknown event": lambda: send(EVENT, ("other", 1)),
    "no log record": lambda: send(EVENT, ("log", {}, False)),
}


@pytest.mark.parametrize("name", NONSENSE)
def test_nonsense_on_the_channel_is_a_crash_and_the_next_call_works(name):
    held = call(filled, 1)
    with pytest.raises(isolate.CrashError):
        call(lambda: NONSENSE[name]())
    assert set(call(filled, 2)) == {2} and set(held) == {1}


def test_a_reply_that_is_cut_off_is_not_delivered():
    class Fatal:
        def __reduce__(self):
            faults.library().segfault()

    with pytest.raises(isolate.CrashError, match="SIGSEGV"):
        isolate.sandboxed(lambda: [filled(1), bytes(LARGE), Fatal()], start="fork")()
    assert set(call(filled, 2)) == {2}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("in_c", [False, True])
def test_a_fork_of_the_sandbox_that_returns_too_does_not_answer(in_c):
    def twice():
        if child := (faults.library(hold_gil=True).fork_and_return if in_c else os.fork)():
            os.waitpid(child, 0)
        return "parent" if child else "child"

    assert isolate.sandboxed(twice, timeout=60)() == "parent"


def test_the_callers_descriptors_stay_flat_through_nonsense():
    counts = set()
    for _ in range(5):
        with pytest.raises(isolate.CrashError):
            call(lambda: server.current.channel.post((PLAIN, b"", (os.dup(1), os.dup(2)))))
        counts.add(len(os.listdir("/proc/self/fd")))
    assert len(counts) == 1


@contextlib.contextmanager
def linked_channels():
    ends = socket_pair(0.05)
    channels = [Channel(end, Side(is_caller=end == ends[0], forked=False)) for end in ends]
    try:
        yield channels
    finally:
        for channel, end in zip(channels, ends, strict=True):
            channel.close()
            os.close(end)


@seeded
@given(st.binary(min_size=1, max_size=300), st.data())
def test_a_packet_that_is_cut_lengthened_or_altered_anywhere_is_refused(payload, data):
    with linked_channels() as (ours, theirs):
        theirs.post((PLAIN, pickle.dumps(payload), ()))
        packet = os.read(ours.descriptor, 1000)
        at = data.draw(st.integers(1, len(packet))) - 1
        flipped = bytes([packet[at] ^ data.draw(st.integers(1, 255))])
        for damaged in (packet[: at or 1], packet + payload, packet[:at] + flipped + packet[at + 1 :], payload):
            os.write(theirs.descriptor, damaged)
            with pytest.raises(Garbled):
                ours.open(ours.receive())
        os.write(theirs.descriptor, packet)
        assert ours.open(ours.receive()) == payload


numbers = st.integers(-2, 4) | st.sampled_from([8 * LARGE, 1 << 20, 1 << 70, None, 1.5, "1"])


@seeded
@given(
    returned=st.lists(st.tuples(numbers, st.booleans()), max_size=1),
    opened=st.lists(st.tuples(numbers, st.sampled_from([0, 1, 4096, None])), max_size=2),
    closed=st.lists(numbers, max_size=1),
    spans=st.lists(st.tuples(numbers, numbers, numbers), max_size=2),
    body=st.sampled_from([None, b"", b"\x80\x05\x97."]),  # The last one stands for its first buffer.
)
def test_any_envelope_is_refused_or_stays_within_its_blocks(returned, opened, closed, spans, body):
    with linked_channels() as (ours, theirs):
        theirs.stage(filled(1))
        theirs.send()
        held = ours.open(ours.receive())
        descriptors = [socket.socket(socket.AF_UNIX).detach() if size is None else file_of(size) for _, size in opened]
        envelope = ((returned, [number for number, _ in opened], closed), spans, body)
        theirs.post((ENVELOPE, pickle.dumps(envelope), tuple(descriptors)))
        with contextlib.suppress(Garbled, Unreadable):
            ours.open(ours.receive())[:] = 0xFF  # Outside a block this would crash, and in a lent one it would show.
        assert held.min() == held.max() == 1


def file_of(size):
    descriptor = memory_file("block")
    os.ftruncate(descriptor, size)
    return descriptor


def test_the_helper_refuses_wrong_arguments():
    for arguments in [(), (0, PLAIN, "text", ()), (0, PLAIN, b"", (0,) * 65), (0, PLAIN, b"", ("0",))]:
        with pytest.raises(TypeError):
            packets.send(*arguments)
    with pytest.raises(TypeError):
        packets.receive(0, b"")
    with pytest.raises(OSError):
        packets.receive(-1, bytearray(1))
