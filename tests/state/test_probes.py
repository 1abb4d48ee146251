"""The C code that compares a dataset with what is remembered of it."""

import signal
import threading
import weakref

import pytest

from isolate._native import probes
from isolate._state.nodes import ATTRIBUTES, DICT, KEYS, LIST, POLL, REGION, UNBOUND


@pytest.mark.parametrize(
    "fields",
    [
        (DICT, [], (), ()),
        (DICT, {}, None, ()),
        (DICT, {1: 2}, (1,), None),
        (DICT, {1: 2}, (1,), ()),
        (KEYS, [], (1,), (2,)),
        (KEYS, {}, [1], (2,)),
        (KEYS, {}, (1,), ()),
        (ATTRIBUTES, 1, ("real",), "text"),
        (LIST, {}, None, ()),
        (LIST, [1], None, [1]),
        (REGION, "text", None, b"bytes"),
        (REGION, 0, None, b"bytes"),
        (REGION, 1 << 70, None, b"bytes"),
        (REGION, 8, None, "text"),
        (POLL, None, None, None),
        (POLL + 1, int, None, 0),
        (1 << 70, int, None, 0),
        ("text", int, None, 0),
        (POLL, int),
    ],
    ids=repr,
)
def test_a_malformed_probe_is_a_type_error(fields):
    with pytest.raises(TypeError):
        probes.changed(([*fields, "owner"],))


def probe_that_calls(kind, action):
    """A probe of one unbound name, whose lookup calls `action`."""

    class Subject:
        @property
        def name(self):
            action()
            raise AttributeError

        def __hash__(self):
            action()
            return 0

    if kind == POLL:
        return [POLL, action, None, None, "owner"]
    live, key = (Subject(), "name") if kind == ATTRIBUTES else ({}, Subject())
    return [kind, live, (key,), (UNBOUND,), "owner"]


@pytest.mark.parametrize("kind", [KEYS, ATTRIBUTES, POLL])
def test_ctrl_c_and_exit_during_a_comparison_are_raised(kind):
    def leave():
        raise SystemExit

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            probes.changed((probe_that_calls(kind, lambda: signal.raise_signal(signal.SIGINT)),))
    finally:
        signal.signal(signal.SIGINT, before)
    with pytest.raises(SystemExit):
        probes.changed((probe_that_calls(kind, leave),))


@pytest.mark.parametrize("kind", [KEYS, ATTRIBUTES])
def test_a_lookup_that_fails_counts_as_an_unbound_name(kind):
    assert probes.changed((probe_that_calls(kind, lambda: 1 / 0),)) is None


@pytest.mark.parametrize("kind", [KEYS, ATTRIBUTES, POLL])
def test_a_probes_fields_outlive_another_thread_that_replaces_them(kind):
    class Value:
        pass

    def empty_the_probe():
        thread = threading.Thread(target=probe.clear)
        thread.start()
        thread.join()
        was_alive.append(reference() is not None)

    was_alive = []
    probe = probe_that_calls(kind, empty_the_probe)
    probe[3] = (Value(),)
    reference = weakref.ref(probe[3][0])
    assert probes.changed((probe,)) == ["owner"]
    assert was_alive == [True]
    assert reference() is None
