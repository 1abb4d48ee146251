"""The bad samples of one dataset and its parts: which sample a failure is of, and which stored entries are its own."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import logging
import os
import re
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from isolate import _torch_internals
from isolate._diagnosis.facts import Caught, Incident
from isolate._diagnosis.failure import Failure
from isolate._diagnosis.text import plain
from isolate._options import Options
from isolate._state.state_digest import code_marks, state_digest
from isolate._state.targets import Target, target_for
from isolate._supervise import cures, fingerprint, records, remember_file
from isolate._supervise.avoid_list import IGNORE_LISTS
from isolate._supervise.bad_entry import Entry
from isolate._supervise.run_log import BadInDataset, run_log, warn_once, write_down
from isolate._supervise.same_record import GIVE_DESCRIBE, View, state_of
from isolate._supervise.subsets import inner_datasets, parts_of

CHANGED = f"the dataset has changed or cannot be compared. {GIVE_DESCRIBE}"


class KnownSamples:
    """`subject` is a dataset, which may be made of parts, or a function. `describe` takes a part and an index there."""

    def __init__(self, subject: Target, options: Options, describe: Callable[[Any, Any], object] | None) -> None:
        self.subject, self._options = subject, options
        self._path = None if os.environ.get(IGNORE_LISTS) else options.remember
        self._describe = describe
        #: By the token of each part.
        self._keys: dict[int, str] = {}
        self._states: dict[int, tuple[Any, float, str | None]] = {}

    @property
    def parts(self) -> list[Any]:
        return parts_of(self.subject.get())

    def key_of(self, part: Any) -> str:
        """Its name in the run's log. A spawned worker's copy of a dataset has only its contents to be told by."""
        target = target_for(part)
        if target.token not in self._keys:
            name = target.shared_name
            if not name:
                siblings = parts_of(getattr(_torch_internals.worker_info(), "dataset", None)), self.parts
                place = next((at for parts in siblings for at, one in enumerate(parts) if one is part), 0)
                name = fingerprint.call_mark(repr((place, fingerprint.length_of(part), records.settings_of(part))))
            self._keys[target.token] = f"{fingerprint.family_name(type(part))} {name}"
        return self._keys[target.token]

    def bad_in(self, part: Any) -> BadInDataset:
        return run_log().bad_in(self.key_of(part))

    def recent_state(self, part: Any) -> str | None:
        """For a caller who compares the record too, and so sees a shuffle at once.

        All but the long lists is compared each time. Those are compared in about 1% of the time, as before a call.
        """
        if not (lists := records.long_lists(part)):
            return state_of(part)
        token, rest, start = target_for(part).token, (lists, state_digest(part, lists)), time.monotonic()
        then, until, state = self._states.get(token, (None, 0.0, None))
        if rest != then or start > until:
            state, cost = state_of(part), time.monotonic() - start
            self._states[token] = rest, start + min(100 * cost, 2.0), state
        return state

    def latest(self) -> list[Entry]:
        """The latest entry of each bad sample, in the order in which the samples were found."""
        found = [(bad.order[name], one) for bad in map(self.bad_in, self.parts) for name, one in bad.latest.items()]
        return [entry for _, entry in sorted(found, key=lambda pair: pair[0])]

    def entry_for(self, part: Any, key: Any, failure: Failure, incident: Incident, changing: Iterable[str]) -> Entry:
        """For a sample that has just failed. `changing` are the attributes that the dataset's samples change."""
        columns = records.columns_of(part)
        values = records.values_at(columns, key)
        names = records.names_in(values.values())
        caught = incident if isinstance(incident, Caught) else Caught(cause=incident.cause)
        told = records.names_in([failure.description, failure.note, re.findall(r"'([^']+)'", failure.detail or "")])
        # A number in the record may be the index of its name, as in files[order[index]].
        numbers = [fingerprint.index_key(value) for value in values.values() if hasattr(value, "__index__")]
        others = [name for at in numbers[:4] for name in records.names_in(records.values_at(columns, at).values())]
        files = records.files_named(part, told) | records.files_named(part, names) | records.files_named(part, others)
        files |= {caught.filename: records.stamp_of(caught.filename)} if caught.filename else {}
        found = [path for path, stamp in files.items() if stamp]
        is_located = names and found and failure.description
        settings = records.settings_behind(part, found) if is_located else records.settings_of(part)
        left_out = set(changing)
        entry = Entry(
            dataset=type(part).__name__,
            index=key,
            record={name: records.mark_of(value) for name, value in values.items()},
            named=bool(names) or type(key) is not int,
            length=fingerprint.length_of(part),
            settings={name: mark for name, mark in settings.items() if name not in left_out},
            state=state_of(part),
            files=files,
            sample="",
            time=_now(),
            retry=False,
            failure=failure,
            numbers={name: mark for name, mark in records.numbers_of(part).items() if name not in left_out},
            code=code_marks(part),
            classes=list(caught.classes),
            outage=caught.is_outage and not caught.filename,
        )
        facts = entry.dataset, entry.length, entry.settings, entry.place, entry.named or entry.state
        same = self._same_sample(part, columns, entry)
        return dataclasses.replace(entry, sample=same or fingerprint.call_mark(ascii(facts)))

    def add(self, part: Any, entry: Entry) -> None:
        """For an entry of this run. The file gets one for each sample in each run, however often that moves."""
        key, log = self.key_of(part), run_log()
        self._states.clear()
        bad = log.bad_in(key)
        is_repeat = self._path in bad.files and entry.state in bad.verdicts.get(entry.place, ())
        log.add_bad([(key, entry)], self._path)
        if self._path and not is_repeat and log.learn("written", self._path, key, entry.sample, bad.refreshes):
            write_down(self._path, [entry])
        if self._path and entry.state is None and not entry.is_identified:
            warn_once(
                ("cannot remember", entry.dataset),
                f"remember= cannot show that an index of {entry.dataset} still means the same record, because the "
                "dataset is very large or holds a native object. So its bad samples are loaded again after a restart. "
                "Give describe=, such as a function that returns the file's name.",
            )

    def recall(self, only_new: bool = False) -> None:
        """Takes in what is in the file of `remember=`. Raises ValueError if that is another kind of file."""
        if not self._path:
            return
        entries, log, topic = open_remembered(self._path, only_new), run_log(), (self._path, self.subject.token)
        last, count, undecided = log.recalled.get(topic, (None, 0, []))
        if count and entries[count - 1 : count] != [last]:  # The file has been edited.
            count, undecided = 0, []
        before = len(log.failures)
        waiting = self.adopt(
            entries[count:] if only_new else [*undecided, *entries[count:]], self._path, is_quiet=only_new
        )
        log.recalled[topic] = entries and entries[-1], len(entries), undecided + waiting if only_new else waiting
        name, new = type(self.subject.get()).__name__, len(log.failures) - before
        if new and not only_new and log.learn("recalled", self._path, name, new):
            text = f"{new} bad sample{'s' * (new != 1)} of {name} remembered from {self._path}"
            logging.getLogger("isolate").warning("isolate: %s", plain(text, 1000))

    def adopt(
        self, entries: Sequence[Entry], path: str | None = None, is_own: bool = False, is_quiet: bool = False
    ) -> list[Entry]:
        """Puts the entries that are of this dataset into the run's log, where they count as bad samples.

        Returns those that only the dataset's state could tell from another's, while that differs. An entry that
        `is_own` needs no such proof to count. Whether an entry spares its sample a try is decided when that is due.
        """
        log, adopted, undecided = run_log(), [], []
        log.refresh()
        views: dict[tuple[str, int | None], list[View]] = {}
        for part in self.parts if entries else ():
            view = View(part, self._describe)
            views.setdefault((view.name, view.length), []).append(view)
        alike: dict[tuple[Any, ...], list[View]] = {}
        left: dict[str, tuple[Entry, str]] = {}
        for entry in entries:
            kind = entry.dataset, entry.length, *entry.settings.items()
            near = views.get((entry.dataset, entry.length), [])
            if kind not in alike:
                alike[kind] = [view for view in near if not view.other_dataset(entry.failure, entry)]
            if any(self.bad_in(view.dataset).has(entry) for view in alike[kind]):
                continue
            if not (found := [view for view in alike[kind] if view.holds(entry)]):
                if near:
                    other = not alike[kind] and near[0].other_dataset(entry.failure, entry)
                    left[entry.sample] = entry, other or "its record is not in this dataset"
                continue
            is_told = entry.named or entry.failure.description
            if len(found) > 1 or not is_told:
                proved = [view for view in found if view.has_state_of(entry)]
                if not (proved or is_own or is_told):
                    undecided.append(entry)
                    continue
                found = proved or [view for view in found if entry.state is view.state is None] or found[:1]
            # A loader's state also has the entries of parts that are sandboxed with options of their own.
            cure = cures.cured_outside(entry, found[0]) or (not is_own and cures.cured_by_options(entry, self._options))
            if cure:
                left[entry.sample] = entry, cure
                continue
            if any(records.stamp_of(file) != then for file, then in entry.files.items()):  # It may have been copied.
                entry = dataclasses.replace(entry, retry=True)
            adopted += [(self.key_of(view.dataset), entry) for view in found]
        log.add_bad(adopted, path, is_recalled=True)
        left |= {entry.sample: (entry, CHANGED) for entry in undecided}
        taken = {name for some in views.values() for view in some for name in self.bad_in(view.dataset).latest}
        for entry, reason in [pair for name, pair in left.items() if name not in taken and not is_quiet][:1]:
            say_not_applied(entry, reason)
        return undecided

    def _same_sample(self, part: Any, columns: dict[str, Any], entry: Entry) -> str | None:
        """The earlier bad sample that this one is: it has stayed where it was, or a shuffle has moved it here."""
        bad = self.bad_in(part)
        if entry.place in bad.sample_at or type(entry.index) is not int:
            return bad.sample_at.get(entry.place)
        if self._describe:
            columns = {**columns, records.DESCRIPTION: records.Descriptions(self._describe, part)}
        for name, mark in entry.marks.items():
            holders = bad.holders.get((name, mark), {})
            # A column that still has the value at this index may be one that the shuffle has left alone.
            if not holders or name not in columns or (name != records.DESCRIPTION and entry.index in holders.values()):
                continue
            # If every record with this value is known to be bad, this is one of them. A label has many more.
            with contextlib.suppress(Exception):
                if not records.occurs_more_often(columns[name], entry.index, len(holders), holders.values()):
                    return next(iter(holders))
        if records.has_shuffled_labels(part):
            here = entry.index, entry.failure.description
            return next((sample for place, sample in bad.sample_at.items() if place[:2] == here), None)
        return None


def known_samples(dataset: Any, options: Options) -> KnownSamples:
    """For a loader's dataset, in the trainer. It names the parts, so that all workers will call them alike."""
    for part in parts_of(dataset):
        target_for(part).give_name()
    return KnownSamples(target_for(dataset), options, options.describe)


def describes_parts(options: Options, dataset: Any) -> Callable[[Any, Any], object] | None:
    """The `describe=` of a sandboxed Subset or ConcatDataset takes that, and not its parts."""
    return None if inner_datasets(dataset) else options.describe


def say_not_applied(entry: Entry, reason: str) -> None:
    if run_log().learn("not applied", entry.dataset):
        text = f"{entry.failure.label} was bad in an earlier run, but is not passed over: {reason}"
        logging.getLogger("isolate").warning("isolate: %s. This is said once.", plain(text, 1000))


def open_remembered(path: str, only_new: bool = False) -> list[Entry]:
    """Creates the file if need be. Raises ValueError if it is another kind of file. No other fault stops the run."""
    try:
        contents = remember_file.read(path, only_new)
    except OSError as error:
        warn_once(("cannot read", path), f"{plain(path, 1000)} cannot be read for remember=: {error.strerror}")
        return []
    if not contents.data and run_log().learn("created", path):
        write_down(path, [])
    if contents.damage:
        text = f"{path} is damaged at {contents.damage[0]}. The samples of such lines are tried again."
        warn_once(("damaged", path), plain(text, 1000))
    return contents.entries


def entry_for_call(failure: Failure, arguments: Any) -> Entry:
    """For a call that has no index. It counts, but is never passed over or written down."""
    name = f"{failure.target} {fingerprint.call_mark(arguments)}"
    return Entry(failure.target, None, {"call": name}, True, None, {}, None, {}, name, _now(), False, failure)


def _now() -> str:
    return datetime.datetime.now(datetime.timezone.utc).isoformat()
