"""The text of a report: what failed, where, how sure we are, and what to do."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence

from isolate._diagnosis.facts import FailureFacts
from isolate._diagnosis.python_stacks import shorten, your_code
from isolate._diagnosis.text import plain, quote_path, safe_repr, unquote_path
from isolate._diagnosis.values import is_integer
from isolate._startup.flags import with_flags

_HEADING_WIDTH = 13
_SHOWN_FRAMES = 6
_SHOWN_OUTPUT = 5
_SHOWN_RECENT = 16
_SHOWN_THREAD_GROUPS = 8
_NAMELESS = re.compile(r"(.+)\+0x[0-9a-f]+")
_REPORT_LINE = re.compile(r"^ +(?:reproduce +.+? -m isolate replay (?:--rerun )?|report +)(.+)$", re.MULTILINE)
_RERUN = "--rerun may run the script again up to this dataset, and withholds Python's writes to existing files"

_VERBS = {
    "signal": "crashed",
    "exit": "exited",
    "deadlock": "deadlocked",
    "timeout": "timed out",
    "memory": "ran out of memory",
    "killed": "was killed",
    "garbled": "sent a garbled reply",
    "listed": "is listed as bad",
    "exception": "raised an exception",
}
_STAGES = {
    "start": "while its sandbox was starting",
    "setup": "during setup=",
    "worker_init_fn": "during worker_init_fn",
    "collate_fn": "during collate_fn",
    "iteration": "during iteration",
    "trainer": "outside any sandbox",
}
_PROCESSES = {"fork": "a new fork", "fresh": "a fresh interpreter"}
_POLICIES = {
    "replace": 'on_crash="replace": another sample takes the place of a bad one',
    "drop": 'on_crash="drop": a bad sample is left out',
    "call": "on_crash is called to stand in for a bad sample",
}


def label(failure: FailureFacts) -> str:
    target = plain(failure.target, 120)
    if failure.index is not None and not target.endswith(")"):
        return f"{target}[{_subscript(failure.index)}]"
    return target if failure.stage or target.endswith(")") else f"{target}()"


def report(failure: FailureFacts) -> str:
    lines = [_headline(failure)]
    for heading, texts in _rows(failure):
        for position, text in enumerate(texts):
            lines.append(_row("" if position else heading, plain(text, 600)))
    if failure.report and (failure.cause == "killed" or failure.replay == "no"):
        lines.append(_row("report", quote_path(failure.report)))
        lines += [_row("", text) for text in _without_secret(failure)]
    elif failure.report and failure.replay == "rerun":
        lines += [_row("reproduce", replay_command(failure, "--rerun")), _row("", _RERUN)]
    elif failure.report:
        lines.append(_row("reproduce", replay_command(failure)))
    # The policy applies only to a sample that is to blame.
    if not (failure.delivered or failure.stage or failure.cause == "killed"):
        if failure.policy == "raise":
            is_call = label(failure).endswith(")")  # A call has no index, so no other sample can replace it.
            policy = "on_crash=lambda failure: ..." if is_call else _advice(failure, 'on_crash="replace"')
            lines.append(_row("carry on", policy))
        else:
            lines.append(_row("policy", _advice(failure, plain(_POLICIES.get(failure.policy, failure.policy)))))
    return "\n".join(lines)


def note_text(note: Mapping[str, object]) -> str:
    return ", ".join(f"{name}={safe_repr(value)}" for name, value in note.items())


def replay_command(failure: FailureFacts, *flags: str) -> str:
    """It names the interpreter, since `python` may be another one in the reader's shell, or none."""
    python, report = quote_path(failure.python or "python"), quote_path(failure.report or "REPORT")
    return " ".join([python, "-m isolate replay", *flags, report])


def _without_secret(failure: FailureFacts) -> list[str]:
    """Why there is no `reproduce` row, and what to type, if a factory would make up for what was left out."""
    command = failure.recipe.get("command")
    why = str(command.get("missing", "")) if isinstance(command, dict) else ""
    if factory := failure.recipe.get("factory"):
        why = "the factory's arguments were not kept, since they may hold a secret" * str(factory).endswith("(...)")
    if not why.endswith("a secret") or failure.cause == "killed":
        return []
    if failure.index is None:
        return [plain(why, 600)]
    return [plain(why, 600), f"name a function that returns the dataset: {replay_command(failure)} module:factory"]


def report_named_in(text: str) -> str | None:
    """The file of the last report in a text, such as a traceback."""
    for match in reversed(list(_REPORT_LINE.finditer(text))):
        # Only a row's heading counts. A row's further lines are indented more, and may be a library's output.
        if match[0][2] != " ":
            try:
                return unquote_path(match[1])
            except ValueError:
                return None
    return None


def _row(heading: str, text: str) -> str:
    return f"  {heading:<{_HEADING_WIDTH}}{text}"


def _advice(failure: FailureFacts, text: str) -> str:
    return with_flags(text) if failure.under_run else text


def _subscript(index: object) -> str:
    if isinstance(index, tuple) and len(index) > 1:
        return plain(", ".join(map(_index_text, index[:100])), 80)
    return plain(_index_text(index), 80)


def _index_text(index: object, nested: bool = False) -> str:
    if is_integer(index) and not isinstance(index, int):
        index = int(index)  # type: ignore[call-overload]
    if isinstance(index, slice) and not nested:
        parts = (index.start, index.stop) if index.step is None else (index.start, index.stop, index.step)
        return ":".join("" if part is None else _index_text(part, nested=True) for part in parts)
    if isinstance(index, list) and not nested:
        shown = [_index_text(part, nested=True) for part in index[:8]]
        return f"[{', '.join(shown)}{f', and {len(index) - 8} more' if len(index) > 8 else ''}]"
    return safe_repr(index)


def _headline(failure: FailureFacts) -> str:
    words = [label(failure)]
    if failure.description:
        words.append(f"({plain(failure.description, 200)})")
    words.append(_VERBS.get(failure.cause, "failed"))
    if failure.stage:
        words.append(_STAGES.get(failure.stage) or f"during {plain(failure.stage)}")
    if failure.heap_corruption:
        words[-1] += ","
        words.append("heap corruption noticed")
    elif failure.stage == "trainer" and failure.library:
        words[-1] += ","
    if failure.library:
        words.append(plain(f"in {failure.library} {failure.library_version or ''}".rstrip()))

    facts = []
    if failure.signal:
        facts.append(failure.signal + ("" if failure.address is None else f" at address {failure.address:#x}"))
    if failure.exit_code is not None:
        facts.append(f"exit code {failure.exit_code}")
    if failure.detail:
        facts.append(failure.detail)
    return " ".join(words) + (f": {plain(', '.join(facts))}" if facts else "")


def _rows(failure: FailureFacts) -> Iterator[tuple[str, Sequence[str]]]:
    if yours := your_code(failure.python_stack):
        yield "your code", [shorten(yours)]
        # The frames further in, which are in installed packages, show how the native code was reached.
        inner = failure.python_stack[: failure.python_stack.index(yours)]
        yield "by way of", _first([shorten(frame) for frame in inner], 3)
    yield "native", _first(_folded(failure.native_stack), _SHOWN_FRAMES)
    yield "threads", list(_thread_lines(failure))
    if failure.note:
        yield "note", [note_text(failure.note)]
    yield "last output", failure.output[-_SHOWN_OUTPUT:]

    if failure.delivered:
        yield "delivered", ["it passed alone in a new process, so it is not blamed"]
    elif failure.confirmed:
        verb = {"signal": "crashes", "exit": "exits", "deadlock": "deadlocks"}.get(failure.cause, "fails")
        alone = "" if failure.stage else " alone"
        yield "confirmed", [f"it {verb} again{alone}, in {_PROCESSES.get(failure.confirmed, failure.confirmed)}"]
    if failure.recent and failure.cause != "killed":
        if failure.delivered and failure.cause == "signal":
            yield "suspects", [f"an earlier sample may have damaged the heap; the latest were {_recent(failure)}"]
        elif failure.delivered or (failure.heap_corruption and not failure.confirmed):
            yield "before it", [f"the process had served {_recent(failure)}"]
    yield "remarks", failure.remarks
    if failure.hint:
        yield "hint", [_advice(failure, failure.hint)]
    if where := _where(failure):
        yield "where", [where]


def _first(frames: Sequence[str], count: int) -> list[str]:
    if len(frames) <= count + 1:
        return list(frames)
    return [*frames[:count], f"and {len(frames) - count} more frames"]


def _folded(frames: Sequence[str]) -> list[str]:
    """A stripped library's frames say little, so each run of them shares a line."""
    lines = []
    for file, run in itertools.groupby(frames, key=lambda frame: (match := _NAMELESS.fullmatch(frame)) and match[1]):
        first, *rest = run
        if file and rest:
            callers = ", ".join(frame[len(file) :] for frame in rest[:4])
            lines.append(f"{first}, called from {callers}{', ...' if rest[4:] else ''}")
        else:
            lines += [first, *rest]
    return lines


def _recent(failure: FailureFacts) -> str:
    return ", ".join(plain(_index_text(index), 30) for index in failure.recent[-_SHOWN_RECENT:])


def _thread_lines(failure: FailureFacts) -> Iterator[str]:
    """Threads with equal stacks, such as those of a pool, are shown once."""
    groups: dict[tuple[tuple[str, ...], tuple[str, ...]], list[str]] = {}
    for thread in failure.other_threads:
        groups.setdefault((thread.native_stack, thread.python_stack), []).append(thread.name)
    ordered = sorted(groups.items(), key=lambda group: not group[0][1])
    for (native, python), names in ordered[:_SHOWN_THREAD_GROUPS]:
        yield names[0] + (f" and {len(names) - 1} alike" if len(names) > 1 else "")
        yours = your_code(python)
        for frame in [*([shorten(yours)] if yours else []), *_folded(native)[:3]]:
            yield f"  {frame}"
    if hidden := sum(len(names) for _, names in ordered[_SHOWN_THREAD_GROUPS:]):
        yield f"and {hidden} more threads"


def _where(failure: FailureFacts) -> str:
    places = [
        f"{name} {value}" for name, value in (("rank", failure.rank), ("worker", failure.worker)) if value is not None
    ]
    count = failure.bad_so_far
    parts = [", ".join(places), f"{count} bad sample{'' if count == 1 else 's'} so far" if count else ""]
    return "; ".join(filter(None, parts))
