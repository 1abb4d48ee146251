"""From the facts to what they mean: each finding with its consequence and its cure."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from .examine import Facts, Library
from .libraries import GNU_OPENMP
from .limits import size
from .mechanisms import MECHANISMS

_SANDBOX = "Put @isolate.sandboxed on __getitem__, or use isolate.DataLoader."
_SMALL_SHM = 2**30
_FEW_DESCRIPTORS = 4096
_FEW_TASKS = 1024


class Finding(NamedTuple):
    #: A fault happens already. A risk becomes a fault under the condition that its consequence names.
    level: Literal["fault", "risk", "note"]
    #: Stays the same from release to release, for scripts.
    code: str
    what: str
    consequence: str
    cure: str


def findings(facts: Facts) -> list[Finding]:
    rules = (_imports, _openmp, _numba, _fftw, _threads, _start_method, _limits, _mechanisms)
    found = [finding for rule in rules for finding in rule(facts)]
    return sorted(found, key=lambda finding: ("fault", "risk", "note").index(finding.level))


def _imports(facts: Facts) -> Iterator[Finding]:
    for entry in facts.imports:
        if entry.outcome == "ok":
            continue
        verb = {"missing": "found nothing", "slow": "did not finish"}.get(entry.outcome, entry.outcome)
        what = f"import {entry.module} {verb}: {entry.cause}"
        consequence = "No program gets past this import."
        cure = "Install another version or build of it: --python compares environments."
        if entry.conflicts_with:
            earlier = ", ".join(entry.conflicts_with)
            consequence = f"It imports alone, but not after {earlier}."
            cure = f'Try importing {entry.module} first, or only inside a sandboxed function with start="fresh".'
        elif entry.outcome == "missing":
            cure = "Install it in this environment, or run from the folder that holds it."
        elif entry.outcome == "slow":
            consequence = "It hangs, or it is slower than --timeout allows."
            cure = "Raise --timeout if it is merely slow. Otherwise see what that line waits for."
        yield Finding("fault", f"import-{entry.outcome}", what, consequence, cure)


def _openmp(facts: Facts) -> Iterator[Finding]:
    copies = [library for library in facts.libraries if library.kind == "OpenMP"]
    gnu = [library for library in copies if library.name == GNU_OPENMP]
    if running := [library for library in gnu if library.running]:
        yield Finding(
            "fault" if facts.start_method == "fork" else "risk",
            "openmp-running",
            f"the imports left a GNU OpenMP thread pool running ({_whose(running)})",
            "A forked worker inherits the pool without its threads, and hangs in its first parallel region.",
            _SANDBOX,
        )
    # torch sets its workers to one thread, which keeps its own copy out of trouble.
    if idle := [library for library in gnu if not library.running and library.package != "torch"]:
        yield Finding(
            "risk",
            "openmp-fork",
            f"GNU OpenMP is loaded ({_whose(idle)})",
            "Once this process has run parallel code in it, a forked worker hangs when it does the same.",
            _SANDBOX,
        )
    if old := [library for library in gnu if library.can_pause is False]:
        yield Finding(
            "note",
            "openmp-old",
            f"a GNU OpenMP is older than GCC 9 ({_whose(old)})",
            "isolate cannot stop its pool before a fork, so a sandbox may need a slower, fresh interpreter.",
            'Upgrade that package, or pass start="fresh" to skip the attempt.',
        )
    if {"Intel OpenMP", "LLVM OpenMP"} <= {library.name for library in copies}:
        yield Finding(
            "risk",
            "openmp-clash",
            f"Intel's and LLVM's OpenMP are both loaded ({_whose(copies)})",
            "When both are used, they can deadlock or abort the process.",
            'Set MKL_THREADING_LAYER=GNU, or import one of the packages only inside a sandbox with start="fresh".',
        )
    elif len(copies) > 1:
        yield Finding(
            "note",
            "openmp-copies",
            f"{len(copies)} copies of OpenMP are loaded ({_whose(copies)})",
            "Each has a pool of its own, and torch.set_num_threads limits only one, so workers compete for the cores.",
            "Under isolate.DataLoader or @isolate.sandboxed, idle threads sleep. To have fewer threads too, set "
            "OMP_NUM_THREADS=1 for the workers, or call threadpoolctl.threadpool_limits(1) in worker_init_fn.",
        )
    if threaded := [library for library in facts.libraries if library.kind == "BLAS" and (library.threads or 1) > 1]:
        yield Finding(
            "note",
            "blas-threads",
            f"BLAS runs up to {max(library.threads or 1 for library in threaded)} threads ({_whose(threaded)})",
            "Each worker that multiplies large matrices starts that many, which can be slower than one each.",
            "Call threadpoolctl.threadpool_limits(1) in worker_init_fn.",
        )


def _numba(facts: Facts) -> Iterator[Finding]:
    if not facts.numba:
        return
    starter = next((entry.module for entry in facts.imports if entry.started_numba), None)
    if facts.numba["layer"] == "omp" and facts.numba["vendor"] == "GNU":
        if starter:
            what = f"import {starter} starts numba's omp threading layer"
            consequence = "A forked worker is terminated when it calls any parallel=True kernel."
        else:
            what = "numba's threading layer is omp"
            consequence = "Once this process has compiled a parallel=True kernel, a forked worker dies calling one."
        level: Literal["fault", "risk"] = "fault" if starter and facts.start_method == "fork" else "risk"
        yield Finding(level, "numba-omp", what, consequence, _SANDBOX)
    elif facts.numba["layer"] == "workqueue":
        yield Finding(
            "risk",
            "numba-workqueue",
            "numba's threading layer is workqueue",
            "The process aborts if two threads are in parallel=True kernels at once.",
            'Put @isolate.locked("numba") on the code that calls them.',
        )


def _fftw(facts: Facts) -> Iterator[Finding]:
    if copies := [library for library in facts.libraries if library.kind == "FFTW"]:
        hooks = facts.mechanisms.get("FFTW planner lock", "untried") is None
        cure = 'Put @isolate.locked("fftw") on the code that uses it.'
        yield Finding(
            "risk",
            "fftw-planner",
            f"FFTW is loaded ({_whose(copies)})",
            "Threads that plan at once can corrupt the heap, and threads that share a plan's arrays get wrong data.",
            f"{cure} For planning alone, isolate.lock_fftw_planner() is enough." if hooks else cure,
        )


def _threads(facts: Facts) -> Iterator[Finding]:
    # OpenBLAS stops its own threads at a fork, and OpenMP's have a finding of their own.
    explained = Counter[str]()
    for library in facts.libraries:
        if library.name == "OpenBLAS" and library.threading_layer != "openmp":
            explained[library.module] += library.threads - 1 if library.threads else facts.limits.cores
    pooled = sum(library.running or 0 for library in facts.libraries)
    for entry in facts.imports:
        native = len(entry.native_threads) - explained[entry.module] - pooled
        if native > 0 or entry.python_threads:
            names = dict.fromkeys([*entry.python_threads, *(entry.native_threads if native > 0 else [])])
            yield Finding(
                "risk",
                "import-threads",
                f"import {entry.module} starts threads ({', '.join(names)})",
                "A forked worker has none of them. It hangs if it waits for one, or for a lock that one was holding.",
                f"{_SANDBOX} `python -m isolate check` shows whether your dataset needs it.",
            )


def _start_method(facts: Facts) -> Iterator[Finding]:
    if facts.start_method == "fork":
        yield Finding(
            "note",
            "start-fork",
            "DataLoader workers start by fork",
            "They share the offset of each file that the dataset has open, so reads can return another worker's data.",
            f"Open files in the worker. Or: {_SANDBOX[0].lower()}{_SANDBOX[1:]}",
        )
    elif facts.start_method:
        yield Finding(
            "note",
            "start-pickled",
            f"DataLoader workers start by {facts.start_method}",
            "The dataset must pickle, which open handles do not, and each worker holds a copy of it.",
            "Open handles in the worker, or use isolate.DataLoader.",
        )


def _limits(facts: Facts) -> Iterator[Finding]:
    limits = facts.limits
    if limits.shm_free is None or limits.shm_free < _SMALL_SHM:
        yield Finding(
            "risk",
            "small-shm",
            "/dev/shm is not writable"
            if limits.shm_free is None
            else f"/dev/shm has only {size(limits.shm_free)} free",
            'torch\'s workers put their batches there, and fail with "Bus error" or "No space left" when it is full.',
            "Use isolate.DataLoader, which does not need it, or enlarge it (docker run --shm-size=8g).",
        )
    if limits.descriptors is not None and limits.descriptors < _FEW_DESCRIPTORS:
        can_raise = limits.descriptors_hard is None or limits.descriptors_hard > limits.descriptors
        ulimit = f", or run `ulimit -n {min(limits.descriptors_hard or 65536, 65536)}`" if can_raise else ""
        yield Finding(
            "risk",
            "few-descriptors",
            f"a process may have only {limits.descriptors} open files",
            'Each tensor from a torch worker holds one while you keep it: "Too many open files", or a hang.',
            f"Use isolate.DataLoader, or clone the tensors that you keep{ulimit}.",
        )
    if limits.cgroup_memory:
        yield Finding(
            "note",
            "memory-limit",
            f"the container or job has {size(limits.cgroup_memory)} of the machine's {size(limits.memory)}",
            'Beyond that, /dev/shm included, the kernel kills a worker: "killed by signal: Killed".',
            "Use fewer workers or a smaller prefetch_factor. For a library that leaks, pass max_memory= to isolate.",
        )
    if limits.address_space:
        yield Finding(
            "risk",
            "address-space",
            f"a process may map only {size(limits.address_space)}",
            "Thread stacks and mapped files count, so allocations fail, often by an abort, with memory to spare.",
            "Run `ulimit -v unlimited`, and limit memory with a cgroup instead.",
        )
    if limits.cgroup_cores and limits.cgroup_cores < limits.cores:
        yield Finding(
            "note",
            "cpu-quota",
            f"the container may use {limits.cgroup_cores:g} of the {limits.cores} cores that it sees",
            "Libraries size their pools by the cores that they see, and are then throttled.",
            f"Set OMP_NUM_THREADS, and keep num_workers near {max(1, round(limits.cgroup_cores))}.",
        )
    if limits.tasks and limits.tasks < _FEW_TASKS:
        yield Finding(
            "risk",
            "few-tasks",
            f"only {limits.tasks} processes and threads may run",
            'Each worker\'s pools count. Beyond that, starting one fails with "Resource temporarily unavailable".',
            "Raise `ulimit -u` or the container's pids limit, or set OMP_NUM_THREADS=1.",
        )


def _mechanisms(facts: Facts) -> Iterator[Finding]:
    for name, mechanism in MECHANISMS.items():
        error = facts.mechanisms.get(name)
        if error and not (name.endswith("sandbox") and facts.mechanisms["C helper"]):
            what = f"isolate's {name} does not work here: {error}"
            yield Finding("risk", "mechanism", what, mechanism.consequence, mechanism.cure)
    for subject, error in facts.unknown.items():
        what = f"{subject} could not be inspected: {error}"
        if subject == "threadpoolctl":
            consequence = "The versions and thread counts of the libraries are not shown."
            yield Finding("note", "uninspected", what, consequence, "Install the newest threadpoolctl.")
        else:
            consequence = "Code that uses it after these imports may fail in the same way."
            yield Finding("risk", "uninspected", what, consequence, "Name fewer modules, to see which one matters.")


def _whose(libraries: Sequence[Library]) -> str:
    def whose(library: Library) -> str:
        if library.package and library.package.lower() == library.module.partition(".")[0].lower():
            return f"{library.package}'s"
        return f"{library.package or 'the system'}'s, by import {library.module}"

    return "; ".join(dict.fromkeys(map(whose, libraries)))
