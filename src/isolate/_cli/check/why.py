"""Words for the mechanism of a fault. They say what was seen, and a general fact that explains it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from isolate._diagnosis.facts import Incident
from isolate._diagnosis.hints import hint_for

from ..doctor.child import Ending
from ..doctor.threads import SPINNING, ThreadState
from .config import FORKS, SPAWN, THREADS
from .results import CRASHED, RAISED, RIGHT, Row

_MAX_NAMED = 4
_ACTIVITIES = {
    SPINNING: "spins",
    "endless": "waits with no deadline",
    "timed": "waits with a deadline",
    "reading": "is blocked in a read",
    "writing to": "is blocked in a write",
    "waiting for a file lock on": "waits for a file lock",
}


def explain_stall(ending: Ending) -> str | None:
    """For a forked worker that spins or waits for a thread: which of the parent's threads it lacks."""
    worker, forking = ending.threads.get(ending.location.pid or 0), ending.last("forking")
    if not forking or not worker or ending.location.pid == ending.pid or not worker[0].waits_for_threads:
        return None
    stuck = next((thread for thread in worker[1:] if thread.id in (worker[0].joined, worker[0].holder)), worker[0])
    subject = "The worker" if stuck is worker[0] else "The worker waits for one of its own threads, which"
    doing = f"{subject} {_doing(stuck)}"
    parent = {thread.id: thread for thread in ending.threads.get(ending.pid, ())}
    # A native thread that has ended since may have been ended for the fork, as OpenBLAS does with its pool.
    lost = {number: name for number, name in forking["threads"] if name or number in parent}
    if stuck.holder in lost:
        holder = _describe({stuck.holder: lost[stuck.holder]}, parent)
        return f"{doing}, for a lock that was held at the fork. The fork copied the lock, but not its holder: {holder}."
    for library in stuck.libraries:
        count = sum(library in parent[number].libraries for number, name in lost.items() if not name)
        # A library that has started its pool again has lost nothing.
        if count > sum(library in thread.libraries for thread in worker if thread is not stuck):
            return (
                f"{doing}. The threads of {library} were lost in the fork: the parent had {count}, and a fork copies "
                "only the thread that calls it."
            )
    if not lost:
        return f"{doing}. The fork was not seen to lose any thread."
    if stuck.wants_lock:
        return (
            f"{doing}, for a lock. A lock that is held at a fork stays held, since the fork does not copy the other "
            f"threads. The parent had these: {_describe(lost, parent)}."
        )
    return f"{doing}. It lacks these threads of the parent, which a fork does not copy: {_describe(lost, parent)}."


def explain_by_trial_alone(fault: Row, ending: Ending, alone: Row, ending_alone: Ending) -> str:
    """`alone` is the same way of loading as `fault`, with a single thread or worker."""
    worker = ending.threads.get(ending.location.pid or 0) if fault.way != THREADS else None
    sentences = [f"The worker {_doing(worker[0])}."] if worker and ending.location.pid != ending.pid else []
    shared = dict.fromkeys(_sharing(event["what"], event["is_file"]) for event in ending_alone.all("shared"))
    return " ".join(sentences + (list(shared)[:_MAX_NAMED] or [_alone(fault, alone)]))


def known_mechanism(fault: Row, ending: Ending) -> str | None:
    """The hint that a crash report would give, without its advice, since the cures are tried."""
    hint = ending.location.hint
    if not hint and fault.outcome == CRASHED:  # A process that ends itself with SIGTERM leaves only its output.
        hint = hint_for(Incident(cause="exit", output=tuple(ending.output)))
    return hint and f"Hint: {hint.partition('. ')[0]}."


def _doing(thread: ThreadState) -> str:
    doing = _ACTIVITIES.get(thread.activity, f"is {thread.activity}")
    if thread.libraries:
        return f"{doing} in {', called by '.join(thread.libraries)}"
    return doing


def _describe(lost: Mapping[int, str | None], parent: Mapping[int, ThreadState]) -> str:
    libraries = Counter(_first(parent[number].libraries) for number, name in lost.items() if not name)
    parts = [*filter(None, lost.values()), *(f"{count} in {library}" for library, count in libraries.most_common())]
    return ", ".join(parts[:_MAX_NAMED]) + " and others" * (len(parts) > _MAX_NAMED)


def _first(libraries: Sequence[str]) -> str:
    return libraries[0] if libraries else "native code"


def _sharing(what: str, is_file: bool) -> str:
    if is_file:
        return (
            f"Samples move the offset of {what}. It was opened before the fork, so the workers share one offset, and "
            "move it under each other."
        )
    return (
        f"Samples read from {what}. It was opened before the fork, so the workers share it, and each can take data "
        "that was meant for another."
    )


def _alone(fault: Row, alone: Row) -> str:
    one = "thread" if fault.way == THREADS else "worker"
    if alone.outcome == RIGHT:
        clash = "a race between the threads" if fault.way == THREADS else "a clash between the workers"
        unseen = " No inherited descriptor was seen in use." * (fault.way in FORKS)
        return f"A single {one} loaded {alone.loads} samples right, which points to {clash}.{unseen}"
    if alone.outcome != fault.outcome:
        return f"A single {one} fails too, but in another way: {alone.cause}."
    start = f"A single {one} fails too, so the fault needs no second {one}."
    if alone.loads:  # It may come with the number of samples, as a leak does.
        return start
    if fault.way == SPAWN:
        return f"{start} A spawned worker has only a pickled copy of the dataset, and has not run the factory."
    verb = "refuses to work" if fault.outcome == RAISED else "does not work"
    where = "outside the thread that built the dataset" if fault.way == THREADS else "in a forked worker"
    return f"{start} From its first samples, the code {verb} {where}."
