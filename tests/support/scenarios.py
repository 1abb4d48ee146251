"""Takes a dataset of some habits through a list of steps, with isolate and its crashes or with neither."""

import contextlib
import copy
import dataclasses
import gc
import json
import logging
import multiprocessing
import os
import pickle
import random
import signal
import tempfile
import traceback
import warnings
from pathlib import Path

import numpy as np
import psutil
import torch
from habits import CONTENT, HABITS, ORDERS, RECORDS, worker_seed
from processes import is_gone, members, wait_until
from run_logs import start_new_run
from same_support import seed_everything

import isolate
from isolate._supervise.subsets import parts_of

CLASS_NAME = "Samples"
#: What stands in for a bad record.
SKIPPED = {"record": None}
#: Seconds after which a scenario counts as hung.
TIME_LIMIT = 90


@dataclasses.dataclass(frozen=True)
class Scenario:
    habits: tuple[str, ...]
    #: Each is the name of a method of Trainer, and its arguments.
    steps: tuple[tuple, ...]
    order: str = "ListOrder"
    #: What is decorated: "object", "class" or "method". With None, only isolate's loader protects the dataset.
    decorated: str | None = "object"
    bad_records: tuple[int, ...] = ()
    max_calls: int | None = None
    workers: int = 0
    persistent: bool = False
    batch_size: int = 3
    shuffle: bool = False
    #: Whether worker_init_fn reseeds the generators.
    seeds_workers: bool = False
    #: Whether isolate's loader drops bad records, or gives SKIPPED for them as the decorator does.
    drops: bool = False
    #: What torch's loader reaches the dataset through: a name in LAYERS.
    layers: str = "none"

    def parts(self):
        return {self.order: ORDERS[self.order], **{name: HABITS[name] for name in self.habits}}


@dataclasses.dataclass
class Outcome:
    #: The samples of each step.
    samples: list = dataclasses.field(default_factory=list)
    warnings: list = dataclasses.field(default_factory=list)
    #: The crashes and kills that really took place, apart from those of bad records.
    crashes: int = 0
    kills: int = 0
    error: str | None = None


class Records(torch.utils.data.Dataset):
    def __init__(self, scenario, folder, may_crash):
        # Code that named the table of all habits would reach native libraries, and isolate would then keep no state.
        self.read_order, self.bad_records = ORDERS[scenario.order].mixin.read, scenario.bad_records
        self.reads = {name: HABITS[name].mixin.read for name in scenario.habits}
        self.reseeds = [HABITS[name].mixin.reseed for name in scenario.habits if "reseed" in HABITS[name].changes]
        self.folder, self.path = str(folder), str(folder / "records")
        self.trainer_pid = os.getpid() if may_crash else None
        for part in scenario.parts().values():
            part.mixin.build(self)

    def __len__(self):
        return RECORDS

    def __getitem__(self, index):
        record = self.read_order(self, index)
        is_sandboxed = self.trainer_pid not in (None, os.getpid())
        if record in self.bad_records and not is_sandboxed:
            return SKIPPED
        crash = self._crash_for(index, record) if is_sandboxed else None
        if crash and crash[0] == "before":
            os.kill(os.getpid(), signal.Signals[crash[1]])
        sample = {"record": record, "pid": os.getpid()}
        for name, read in self.reads.items():
            try:
                sample[name] = read(self, record)
            except Exception as error:  # Half of a state may raise. That is a wrong value of this field only.
                if self.trainer_pid is None:
                    raise
                sample[name] = repr(error)
        if crash:
            os.kill(os.getpid(), signal.Signals[crash[1]])
        return sample

    def _crash_for(self, index, record):
        if record in self.bad_records:
            return "after" if record % 2 else "before", "SIGSEGV"
        flag = Path(self.folder, f"crash-{index}")
        if not flag.exists():
            return None
        crash = flag.read_text().split()
        flag.unlink()
        return crash


class TrainersDraws(torch.utils.data.Dataset):
    """Never sandboxed, so its samples come between those that the decorator loads ahead."""

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return {"trainer's draws": (random.random(), np.random.random())}


def halves(dataset):
    return [torch.utils.data.Subset(dataset, range(first, RECORDS, 2)) for first in (0, 1)]


LAYERS = {
    "none": lambda dataset: dataset,
    "Subset": lambda dataset: torch.utils.data.Subset(dataset, np.arange(RECORDS)[::-1]),
    "ConcatDataset": lambda dataset: torch.utils.data.ConcatDataset(halves(dataset)),
    "a plain part": lambda dataset: torch.utils.data.ConcatDataset([*halves(dataset), TrainersDraws()]),
}


def skip(failure):
    return SKIPPED


def reseed_worker(number):
    dataset = parts_of(torch.utils.data.get_worker_info().dataset)[0]
    for reseed in dataset.reseeds:
        reseed(dataset, worker_seed())


class Trainer:
    """Each public method is a kind of step, and returns the samples that the step gives, if any."""

    def __init__(self, scenario, folder, is_protected, outcome):
        self._scenario, self._folder, self._is_protected, self._outcome = scenario, folder, is_protected, outcome
        # A fresh interpreter would take seconds to import torch for each bad record.
        self._options = {"on_crash": skip, "start": "fork", "max_failures": None, "max_calls": scenario.max_calls}
        self._loaders = {}
        self._dataset = self._build(scenario.decorated if is_protected else None)

    def call(self, first, count, crash=None):
        with self._crashing_once(crash):
            return [self._dataset[index % RECORDS] for index in range(first, first + count)]

    def epoch(self, library, crash=None, change=None):
        """The change is made in mid-epoch, after the first batch that has a sample."""
        if library not in self._loaders:
            self._loaders[library] = self._loader(library)
        samples = []
        drops = library == "isolate" and self._scenario.drops
        with self._crashing_once(crash):
            for batch in self._loaders[library]:
                samples += [sample for sample in batch if not (drops and sample == SKIPPED)]
                if change and samples:
                    self.change(*change)
                    change = None
        return samples

    def change(self, habit, method, number):
        getattr(self._scenario.parts()[habit].mixin, method)(self._dataset, number)

    def draw(self):
        return [{"trainer's draws": (random.random(), np.random.random(), torch.rand(1).item())}]

    def kill(self):
        """Kills the sandboxes and isolate's workers that have given samples. All are idle between two steps."""
        if not self._is_protected:
            return
        servers = {sample.get("pid") for samples in self._outcome.samples for sample in samples}
        for process in psutil.Process().children(recursive=True):
            if process.pid in servers and not is_gone(process.pid):
                with contextlib.suppress(psutil.NoSuchProcess):  # It was being replaced anyway.
                    process.kill()
                    self._outcome.kills += 1
                wait_until(lambda pid=process.pid: is_gone(pid))

    def copy(self, how):
        self._loaders.clear()
        self._dataset = pickle.loads(pickle.dumps(self._dataset)) if how == "pickle" else copy.deepcopy(self._dataset)

    def _build(self, decorated):
        protect = isolate.sandboxed(**self._options)

        def __getitem__(self, index):
            return Records.__getitem__(self, index)

        bases = (*(part.mixin for part in self._scenario.parts().values()), Records)
        body = {"__module__": __name__, "__getitem__": protect(__getitem__) if decorated == "method" else __getitem__}
        kind = globals()[CLASS_NAME] = type(CLASS_NAME, bases, body)  # pickle finds a class by its name.
        dataset = (protect(kind) if decorated == "class" else kind)(self._scenario, self._folder, self._is_protected)
        return protect(dataset) if decorated == "object" else dataset

    def _loader(self, library):
        scenario = self._scenario
        arguments = {
            "batch_size": scenario.batch_size,
            "shuffle": scenario.shuffle,
            "num_workers": scenario.workers,
            "persistent_workers": scenario.persistent and scenario.workers > 0,
            "worker_init_fn": reseed_worker if scenario.seeds_workers else None,
            "collate_fn": list,
        }
        if library == "torch":
            return torch.utils.data.DataLoader(LAYERS[scenario.layers](self._dataset), **arguments)
        if not self._is_protected:
            return torch.utils.data.DataLoader(self._dataset, **arguments)
        options = {} if scenario.decorated else dict(self._options)
        if scenario.drops:
            options["on_crash"] = "drop"
        return isolate.DataLoader(self._dataset, **arguments, **options)

    @contextlib.contextmanager
    def _crashing_once(self, crash):
        """`crash` is an index, "before" or "after" the habits have run, and the name of a signal."""
        if not crash:
            yield
            return
        index, moment, name = crash
        flag = self._folder / f"crash-{index}"
        flag.write_text(f"{moment} {name}")
        yield
        self._outcome.crashes += not flag.exists()
        flag.unlink(missing_ok=True)


def play(scenario, is_protected):
    """Runs in a process of its own, so that no scenario leaves anything behind, and a hang can be ended."""
    with tempfile.TemporaryDirectory(prefix="oracle-") as name:
        folder = Path(name)
        (folder / "records").write_bytes(CONTENT)
        (folder / "warnings").touch()
        process = multiprocessing.get_context("fork").Process(target=_train, args=(scenario, folder, is_protected))
        process.start()
        try:
            process.join(TIME_LIMIT)
            exit_code = process.exitcode
        finally:
            process.kill()
            process.join()
            for left_over in members(process):
                with contextlib.suppress(psutil.NoSuchProcess):
                    left_over.kill()
            process.close()
        if exit_code != 0:
            return Outcome(error="the trainer hung" if exit_code is None else f"the trainer ended with {exit_code}")
        outcome = pickle.loads((folder / "outcome").read_bytes())
        outcome.warnings = [json.loads(line) for line in (folder / "warnings").read_text().splitlines()]
        return outcome


def _train(scenario, folder, is_protected):
    os.setsid()
    gc.freeze()
    start_new_run()
    os.environ["XDG_CACHE_HOME"] = str(folder)
    logging.disable(logging.WARNING)
    _write_warnings_to(folder / "warnings")
    torch.set_num_threads(1)
    seed_everything(0)
    outcome = Outcome()
    try:
        trainer = Trainer(scenario, folder, is_protected, outcome)
        for kind, *arguments in scenario.steps:
            outcome.samples.append(getattr(trainer, kind)(*arguments) or [])
        del trainer  # A warning may come as late as when the dataset and its loaders are freed.
        gc.collect()
    except Exception:
        outcome.error = f"in step {len(outcome.samples)}: {traceback.format_exc()}"
    (folder / "outcome").write_bytes(pickle.dumps(outcome))


def _write_warnings_to(path):
    """Workers inherit the hook, and sandboxes pass their warnings on to a process that has it."""

    def show(message, category, *_):
        if issubclass(category, RuntimeWarning) and str(message).startswith("isolate: "):
            with open(path, "a") as file:
                file.write(json.dumps(str(message)) + "\n")

    warnings.resetwarnings()
    warnings.simplefilter("always", RuntimeWarning)
    warnings.showwarning = show
