"""Streams that keep their position in different ways. A fresh interpreter imports them by name."""

import collections
import os
import pathlib
import random
import signal

import faults


class Signals:
    """Called with each row that is read. The rows `at` crash: once each if there is a `folder` to note that in.

    It calls no native library, so isolate sees all that a stream changes, and keeps it from pass to pass.
    """

    def __init__(self, at=(), folder=None, kind="segfault"):
        self.at, self.folder, self.kind = set(at), folder and str(folder), kind

    def __call__(self, row):
        if row not in self.at or (self.folder and os.path.exists(path := f"{self.folder}/struck {row}")):
            return row
        if self.folder:
            pathlib.Path(path).touch()
        return self.crash()

    def crash(self):
        os.kill(os.getpid(), signal.SIGKILL if self.kind == "kill" else signal.SIGSEGV)

    @property
    def have_struck(self):
        return all(os.path.exists(f"{self.folder}/struck {row}") for row in self.at)


class Crashes(Signals):
    def crash(self):
        return super().crash() if self.kind == "kill" else getattr(faults.library(), self.kind)()


class Rows:
    """It has no state_dict(). Each pass has another order, and each row a random draw."""

    def __init__(self, length, read=int):
        self.length, self.read, self.epoch = length, read, 0
        self.own = random.Random(3)

    def __iter__(self):
        self.epoch += 1
        order = random.Random(self.epoch).sample(range(self.length), self.length)
        return ((self.read(row), random.random(), self.own.random()) for row in order)


class Whole:
    """Its state_dict() is complete. As in Hugging Face's streams, every later pass starts from a loaded state."""

    def __init__(self, length, read=int):
        self.length, self.read, self.start = length, read, 0
        self.cursor = collections.deque([0], maxlen=1)  # The caller's copy does not show a deque's changes.

    def __iter__(self):
        self.cursor.append(self.start)
        for row in range(self.start, self.length):
            value = self.read(row)
            self.cursor.append(row + 1)
            yield value

    def state_dict(self):
        return {"next": self.cursor[0]}

    def load_state_dict(self, state):
        self.start = state.pop("next")
        self.cursor.append(self.start)


class Counting:
    """Its state is in numbers, of which it counts one from where it was loaded. A load holds for all later passes."""

    skip = 0

    def __init__(self, length, read=int):
        self.length, self.read, self.count, self.passes = length, read, 0, 0

    def __iter__(self):
        self.count, self.passes = 0, self.passes + 1
        while (row := self.skip + self.count) < self.length:
            value = self.read(row), row < 2 and self.passes
            self.count += 1
            yield value

    def state_dict(self):
        return {"next": self.skip + self.count}

    def load_state_dict(self, state):
        self.skip, self.count = state["next"], 0


class Shuffled(Whole):
    """Its state_dict() leaves the shuffle buffer out."""

    def __iter__(self):
        buffer, chooser = [], random.Random(1)
        for row in super().__iter__():
            buffer.append(row)
            if len(buffer) == 8:
                yield buffer.pop(chooser.randrange(8))
        yield from buffer


class RaisesOnLoad(Whole):
    def load_state_dict(self, state):
        raise ValueError("no such shard")


class CrashesOnLoad(Whole):
    def load_state_dict(self, state):
        faults.library().exit_with(3)


class RaisesOnSave(Whole):
    def state_dict(self, samples_seen):
        return {}


class Cursor:
    """An iterator that has the state, of a dataset that has none."""

    def __init__(self, length, read=int):
        self.length, self.read, self.next = length, read, 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.next >= self.length:
            raise StopIteration
        self.next += 1
        return self.read(self.next - 1)

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


class WithCursor:
    def __init__(self, length, read=int):
        self.length, self.read = length, read

    def __iter__(self):
        return Cursor(self.length, self.read)


class Unrepeatable(Whole):
    """No other process gives the same rows."""

    def __iter__(self):
        return ((row, os.getpid()) for row in super().__iter__())


class Log:
    """Notes which process reads each row, and then passes the row on to `read`."""

    def __init__(self, path, read=int):
        self.path, self.read = str(path), read

    def __call__(self, row):
        with open(self.path, "a") as file:
            print(os.getpid(), row, file=file)
        return self.read(row)

    def rows_by_process(self):
        found = {}
        with open(self.path) as file:
            for pid, row in map(str.split, file):
                found.setdefault(int(pid), []).append(int(row))
        return found
