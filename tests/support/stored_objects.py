"""The objects that users pickle, and what each must still do once it is loaded.

`python stored_objects.py FOLDER`, run in this folder with a release installed, writes that release's pickles. They name
the classes and functions here, so those must keep their names.
"""

import os
import pickle
import sys
from pathlib import Path

import cloudpickle
import faults
import numpy as np
from torch.utils import data

import isolate


class Plain:
    """The class, the length and the bad samples are those of formats/avoid-1.json."""

    def __init__(self, length=300, bad=()):
        self.length, self.bad = length, set(bad)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index in self.bad:
            faults.library().segfault()
        return index, os.getpid()


class Decorated(Plain):
    @isolate.sandboxed(on_crash="replace", start="fork")
    def __getitem__(self, index):
        return super().__getitem__(index)


class Counting(data.IterableDataset):
    def __iter__(self):
        return ((index, os.getpid()) for index in range(4))


def substitute(failure):
    return -failure.index, 0


def describe(dataset, index):
    return f"{index}.ply"


def fill(record, scale, out):
    out.fill_(record[0] * scale)


@isolate.sandboxed
def decorated_pid():
    return os.getpid()


@isolate.locked("stored")
def decorated_double(value):
    return 2 * value


def loader(workers):
    made = isolate.DataLoader(
        Plain(6, [1]), 2, num_workers=workers, on_crash="drop", sample_timeout=60, avoid=[4], start="fork"
    )
    list(made)
    return made


def batcher(**given):
    order = {"sampler": "label-permutation", "labels": [0, 1] * 3, "batch_size": 4, "seed": 7}
    made = isolate.Batcher(Plain(6), fill, shape=(), options=10, **order, **given)
    list(made)
    return made


def class_by_value():
    """As from a notebook. It has served a sample, so isolate has put all its hooks on the class."""

    class Local:
        def __init__(self):
            self.cache = None

        @isolate.sandboxed(start="fork")
        def __getitem__(self, index):
            isolate.note(index=index)
            self.cache = [index]
            return index, os.getpid()

    made = Local()
    made[0]
    return made


def with_scans_list():
    from isolate._supervise.avoid_list import AvoidList

    listed = AvoidList.for_dataset(dataset := Plain(6))
    listed.add(dataset, isolate.Failure(cause="signal", target="Plain", index=4))
    listed.save("avoid.json")
    try:
        return isolate.sandboxed(dataset, avoid="avoid.json", on_crash=substitute)
    finally:
        os.unlink("avoid.json")


def crash_error():
    from isolate._diagnosis.facts import Thread
    from isolate._diagnosis.values import Unrestored

    facts = {"index": Unrestored("<key>"), "other_threads": (Thread("pool", ("wait",), ()),)}
    return isolate.HangError("stuck", isolate.Failure(cause="deadlock", target="Plain", **facts))


def in_sandbox(sample):
    index, pid = sample
    assert pid != os.getpid()
    return index


def indices(batches):
    return [(batch[0].tolist(), os.getpid() in batch[1]) for batch in batches]


def rows(batches):
    return [(batch.input.tolist(), batch.index.tolist(), batch.label.tolist()) for batch in batches]


def report_of(dataset, index):
    try:
        dataset[index]
    except isolate.CrashError as error:
        return error.failure.label, error.failure.description, error.failure.confirmed


#: For each: how it is made, and what is compared between the loaded one and one that is made now.
OBJECTS = {
    "object": (
        lambda: isolate.sandboxed(Plain(6, [2]), on_crash=substitute, start="fork", timeout=60, max_memory="1GB"),
        lambda dataset: [in_sandbox(dataset[index]) for index in range(len(dataset))],
    ),
    "object-with-options": (
        lambda: isolate.sandboxed(Plain(6, [2]), describe=describe, retries=0, start="fork", env={"STORED": "1"}),
        lambda dataset: report_of(dataset, 2),
    ),
    "object-with-scans-list": (with_scans_list, lambda dataset: [in_sandbox(dataset[index]) for index in range(6)]),
    "iterable": (lambda: isolate.sandboxed(Counting()), lambda stream: list(map(in_sandbox, stream))),
    "instance-of-wrapped-class": (
        lambda: isolate.sandboxed(Plain, on_crash=substitute, start="fork", avoid=[3])(6, [2]),
        lambda dataset: (isinstance(dataset, Plain), [in_sandbox(dataset[index]) for index in range(6)]),
    ),
    "instance-with-decorated-method": (lambda: Decorated(6), lambda dataset: in_sandbox(dataset[1])),
    "instance-of-class-by-value": (class_by_value, lambda dataset: in_sandbox(dataset[1])),
    "wrapped-class-by-value": (
        lambda: isolate.sandboxed(Plain, start="fork"),
        lambda kind: in_sandbox(pickle.loads(pickle.dumps(kind(6)))[1]),
    ),
    "decorator-by-value": (
        lambda: isolate.sandboxed(timeout=60),
        lambda decorate: decorate(os.getpid)() != os.getpid(),
    ),
    "function": (lambda: isolate.sandboxed(os.getpid, timeout=60), lambda function: function() != os.getpid()),
    "decorated-function": (lambda: decorated_pid, lambda function: function() != os.getpid()),
    "loader": (lambda: loader(1), lambda loader: (indices(loader), loader.sample_timeout, loader.avoid)),
    "loader-without-workers": (lambda: loader(0), indices),
    "batcher": (lambda: batcher(num_workers=2, on_crash="drop", avoid=[4]), rows),
    "batcher-with-lock": (lambda: batcher(lock="stored"), rows),
    "batch": (lambda: next(iter(batcher(lock="stored"))), lambda batch: rows([batch])),
    "locked-function": (
        lambda: isolate.locked("stored", "other")(abs),
        lambda function: (function(-3), repr(function)),
    ),
    "locked-decorated-function": (lambda: decorated_double, lambda function: function(4)),
    "lock": (lambda: isolate.locked("stored", scope="machine"), repr),
    "locked-library": (lambda: isolate.locked_library(np.arange(4), "stored"), lambda library: int(library.sum())),
    "error": (crash_error, lambda error: (type(error), str(error), error.failure, str(error.failure))),
    "public-functions": (lambda: [getattr(isolate, name) for name in sorted(RELEASED)], list),
}
RELEASED = {
    *("Batcher", "CrashError", "DataLoader", "Failure", "HangError", "SandboxError", "failures"),
    *("lock_fftw_planner", "locked", "locked_library", "note", "refresh", "sandboxed"),
}


def dumps(name):
    made = OBJECTS[name][0]()
    return cloudpickle.dumps(made) if name.endswith("by-value") else pickle.dumps(made)


if __name__ == "__main__":
    import stored_objects

    for module in list(sys.modules.values()):  # cloudpickle would store where they are installed.
        if getattr(module, "__name__", "").startswith(("isolate.", "stored_objects")) and hasattr(module, "__file__"):
            module.__file__ = os.path.basename(module.__file__)
    for name in OBJECTS:
        Path(sys.argv[1], f"{name}.pickle").write_bytes(stored_objects.dumps(name))
