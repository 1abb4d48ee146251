"""What is known about particular failures: one row each, and the first that fits is used."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from isolate._diagnosis.facts import Incident
from isolate._diagnosis.native_stacks import Frame

#: Only this many last lines of output are searched, because older lines may be about an earlier sample.
_RELEVANT_LINES = 6
_CRASH = ("signal", "exit")
_HANG = ("deadlock", "timeout")
_FRESH = 'start="fresh" gives the sandbox a new interpreter'


class _Hint(NamedTuple):
    causes: tuple[str, ...]
    #: Searched for in the lines that `hint_for` makes.
    pattern: str
    text: str


_HINTS = (
    _Hint(
        _CRASH,
        r"^output: .*(Numba workqueue threading layer is terminating|Concurrent access has been detected)",
        "numba's workqueue layer allows one parallel kernel at a time. Put the calls under "
        'isolate.locked("numba"), or install tbb and set NUMBA_THREADING_LAYER=tbb',
    ),
    _Hint(
        _CRASH,
        r"^output: .*fork\(\) called from a process already using GNU OpenMP",
        f"numba's OpenMP layer refuses to run in a fork of a process that has used it. {_FRESH}",
    ),
    _Hint(
        _CRASH,
        r"^output: OMP: Error #15",
        "two copies of the OpenMP runtime are loaded. python -m isolate doctor lists them",
    ),
    _Hint(
        ("deadlock",),
        r"^alone: .*\blibgomp\b",
        f"GNU OpenMP's threads do not survive a fork, and the first parallel region after it waits for them. {_FRESH}",
    ),
    _Hint(
        _CRASH + _HANG,
        r"^frame: fftw[flq]?_(plan_(dft|many|guru|r2r|awake|destroy)|mkapiplan|mkplan|destroy_plan|twiddle_awake)"
        r"|^output: fftw: .*(planner\.c|assertion failed)",
        "FFTW's planner is not thread-safe. If several threads make or destroy plans, call "
        "isolate.lock_fftw_planner() first",
    ),
    _Hint(
        ("deadlock",),
        r"^alone: .*(rayon|tokio|polars|\btbb::|libtbb)",
        f"this library's thread pool does not survive a fork. {_FRESH}",
    ),
    _Hint(
        _CRASH,
        r"^output: .*(std::bad_alloc|memory allocation of \d+ bytes failed)",
        "an allocation failed. A damaged file can declare an absurd size",
    ),
    _Hint(
        _CRASH,
        r"^output: terminate called",
        "a C++ exception was never caught: the last output gives its message",
    ),
    _Hint(
        _CRASH,
        r"^output: \*\*\* (stack smashing|buffer overflow) detected",
        "the library wrote past the end of a buffer",
    ),
    _Hint(
        _CRASH,
        r"^heap: ",
        "the heap was damaged earlier, perhaps by other code: these frames only came upon it",
    ),
    _Hint(
        _CRASH,
        r"^detail: stack overflow",
        "the native stack ran out, usually through endless recursion. If the depth is real, raise ulimit -s",
    ),
    _Hint(
        _CRASH,
        r"^signal: SIGBUS",
        "a mapped file was cut short or could not be read, or /dev/shm is full",
    ),
    _Hint(
        _CRASH,
        r"^signal: SIGILL",
        "the library may be built for a newer processor than this one, or it reached a deliberate trap",
    ),
    _Hint(
        _CRASH,
        r"^library: code compiled by numba",
        "numba does not check indices. With NUMBA_BOUNDSCHECK=1, a bad one raises IndexError",
    ),
    _Hint(
        ("killed",),
        r"^detail: .*OOM killer",
        "memory ran out. max_memory= renews a leaking sandbox in time, and fewer workers need less",
    ),
)


def hint_for(incident: Incident, frames: Sequence[Frame] = ()) -> str | None:
    """`frames` are all the native frames of the failing thread, not only those that the incident shows."""
    facts = [f"signal: {incident.signal}", f"detail: {incident.detail}", f"library: {incident.library}"]
    facts += [f"frame: {frame}" for frame in frames]
    # "alone" marks a frame in a library that no other thread is in. If that library has a pool, a fork has lost it.
    elsewhere = "\n".join(frame for thread in incident.other_threads for frame in thread.native_stack)
    facts += [f"alone: {frame}" for frame in frames if frame.file not in elsewhere]
    facts += [f"output: {line}" for line in incident.output[-_RELEVANT_LINES:]]
    facts += ["heap: damaged"] * incident.heap_corruption
    text = "\n".join(facts)
    fitting = (hint for hint in _HINTS if incident.cause in hint.causes and re.search(hint.pattern, text, re.MULTILINE))
    return next((hint.text for hint in fitting), None)
