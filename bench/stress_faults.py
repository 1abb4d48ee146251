"""The faults of bench/stress.py: a dataset that crashes at every stage, and a process that signals its sandboxes."""

import collections
import contextlib
import ctypes
import json
import os
import random
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil

STAGES = ("request", "sample", "reply", "idle")
ENDS = (lambda: ctypes.string_at(1), os.abort, lambda: ctypes.CDLL(None).exit(3))


def values_of(index, size):
    return np.arange(index * 7919, index * 7919 + size)


def crash_once(mark, index):
    """The file `mark` tells later processes that it has happened."""
    try:
        os.close(os.open(mark, os.O_CREAT | os.O_EXCL))
    except FileExistsError:
        return index
    return ENDS[index % len(ENDS)]()


class FatalToReceive(int):
    mark = None

    def __reduce__(self):
        return crash_once, (self.mark, int(self))


class FatalToSend(int):
    mark = None

    def __reduce__(self):
        return int, (crash_once(self.mark, int(self)),)


def marked(kind, index, mark):
    number = kind(index)
    number.mark = mark
    return number


def stand_in(sizes, failure):
    return int(failure.index), -values_of(failure.index, sizes[failure.index % len(sizes)])


class Treacherous:
    """A sample is (index, values). `plan` says which ones crash once and where; the `bad` ones always do."""

    def __init__(self, count, crashes, sizes, seed, folder):
        self.count, self.sizes, self.folder = count, sizes, folder
        chosen = random.Random(seed).sample(range(count), crashes + max(1, crashes // 20))
        self.plan = {index: STAGES[at % len(STAGES)] for at, index in enumerate(chosen[:crashes])}
        self.bad = frozenset(chosen[crashes:])

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if index in self.bad:
            ctypes.string_at(1)
        stage = self.plan.get(index)
        values = values_of(index, self.size_of(index))
        if stage == "sample":
            crash_once(self.mark(stage, index), index)
        elif stage == "reply":
            return marked(FatalToSend, index, self.mark(stage, index)), values
        elif stage == "idle":
            threading.Timer(0.002, crash_once, (self.mark(stage, index), index)).start()
        return int(index), values

    def size_of(self, index):
        return self.sizes[index % len(self.sizes)]

    def mark(self, stage, index):
        return os.path.join(self.folder, f"{stage}-{index}")

    def indices(self):
        for index in range(self.count):
            is_fatal = self.plan.get(index) == "request"
            yield marked(FatalToReceive, index, self.mark("request", index)) if is_fatal else index

    def set_up(self):
        """Every seventh process crashes as it starts."""
        with open(os.path.join(self.folder, "starts"), "ab", buffering=0) as starts:
            starts.write(b".")
            number = starts.tell()
        if number % 7 == 3:
            crash_once(self.mark("start", number), number)

    def is_right(self, index, values):
        wanted = values_of(index, self.size_of(index))
        return np.array_equal(values, -wanted if index in self.bad else wanted)

    def crashes(self):
        return collections.Counter(path.name.partition("-")[0] for path in Path(self.folder).glob("*-*"))


class Saboteur:
    """Signals a descendant of this process soon after each `strike()`, while the work goes on."""

    def __init__(self, seed):
        command = [sys.executable, __file__, str(os.getpid()), str(seed)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        self._process.stdout.readline()
        self.pid = self._process.pid

    def strike(self):
        self._process.stdin.write(b".")

    def finish(self):
        """Returns how many of each signal it has sent."""
        return json.loads(self._process.communicate(b"!")[0])


def _sabotage(trainer, chooser):
    def victims():
        return [process for process in trainer.children(recursive=True) if process.pid != os.getpid()]

    def send(candidates, number, name):
        with contextlib.suppress(psutil.NoSuchProcess, IndexError):
            chooser.choice(candidates).send_signal(number)  # psutil checks that the id is still that process's.
            sent[name] += 1

    sent = collections.Counter()
    print(flush=True)
    while orders := os.read(0, 4096):
        if b"!" in orders:
            break
        known, luck = victims(), chooser.random()
        time.sleep(chooser.random() * 0.002)
        number = signal.SIGSTOP if luck < 0.05 else signal.SIGKILL  # Nobody here resumes a stopped one.
        send(known, number, number.name)
        if luck > 0.7:
            new = next(filter(None, ([one for one in victims() if one not in known] for _ in range(20))), [])
            number = signal.SIGSTOP if luck > 0.97 else signal.SIGKILL
            send(new, number, f"{number.name} to its successor")
    print(json.dumps(sent))


if __name__ == "__main__":
    _sabotage(psutil.Process(int(sys.argv[1])), random.Random(int(sys.argv[2])))
