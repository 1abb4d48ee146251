"""OpenMP's idle threads sleep in a loader's workers and in their sandboxes, and nothing else changes."""

import ctypes.util
import importlib.util
import json
import os
from pathlib import Path

import pytest
from c_libraries import build_library
from sandbox_support import run
from scripts import variables

pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="on one core, no thread spins")

POOL = r"""
#define _GNU_SOURCE
#include <link.h>
#include <omp.h>
#include <pthread.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

static double seconds(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

static int is_asleep(int thread) {
    char path[64], state = 0;
    snprintf(path, sizeof path, "/proc/self/task/%d/stat", thread);
    FILE *file = fopen(path, "r");
    fscanf(file, "%*[^)]) %c", &state);
    fclose(file);
    return state == 'S';
}

/* Whether a team's second thread uses much CPU time between the end of its work and its sleep. */
static int spins_once(void) {
    clockid_t clock;
    double done;
    int thread;
#pragma omp parallel num_threads(2)
    if (omp_get_thread_num() == 1) {
        thread = gettid();
        pthread_getcpuclockid(pthread_self(), &clock);
        done = seconds(clock);
    }
    for (;; usleep(1000)) {
        int sleeps = is_asleep(thread);
        if (seconds(clock) - done > 200e-6) return 1;
        if (sleeps) return 0;
    }
}

/* An interrupt can add to the time, so one quiet wait decides. */
int spins(void) {
    for (int i = 0; i < 20; i++)
        if (!spins_once()) return 0;
    return 1;
}

/* Its last bits depend on the number of threads. */
double sum(void) {
    double total = 0;
#pragma omp parallel for ordered schedule(static, 1)
    for (int part = 0; part < omp_get_num_threads(); part++) {
        double own = 0;
        for (int i = part; i < 100000; i += omp_get_num_threads()) own += 1.0 / (i + 1);
#pragma omp ordered
        total += own;
    }
    return total;
}

int team(void) {
    int size;
#pragma omp parallel
#pragma omp single
    size = omp_get_num_threads();
    return size;
}

static volatile int is_walking;

static int stay(struct dl_phdr_info *library, size_t size, void *unused) {
    for (is_walking = 1; is_walking;) usleep(1000);
    return 1;
}

static void *walk(void *unused) { return dl_iterate_phdr(stay, NULL), NULL; }

/* Has another thread hold the lock of the loader's list, or let go of it. */
int hold_library_list(int holds) {
    pthread_t thread;
    if (!holds) return is_walking = 0;
    pthread_create(&thread, NULL, walk, NULL);
    while (!is_walking) usleep(1000);
    return 1;
}
"""
SCRIPT = """
    import ctypes, json, torch
    from sandbox_support import mappings

    def pools():
        # torch's libgomp is in the global scope, and would otherwise serve them all.
        found = [ctypes.CDLL(path, os.RTLD_DEEPBIND) for path in sys.argv[1:]]
        for pool in found:
            pool.sum.restype = ctypes.c_double
        return found

    def spins():
        return [pool.spins() for pool in pools()]

    def work():
        return [(pool.team(), pool.sum().hex()) for pool in pools()], os.environ.get("OMP_WAIT_POLICY")

    class Calls(torch.utils.data.Dataset):
        def __init__(self, function):
            self.function = function

        def __len__(self):
            return 2

        def __getitem__(self, index):
            return json.dumps(self.function())

    def same(samples):
        (sample,) = set(samples)
        return json.loads(sample)

    def stock(function, **options):
        return same(torch.utils.data.DataLoader(Calls(function), batch_size=None, num_workers=2, **options))

    def loader(function, workers=2, **options):
        return same(isolate.DataLoader(Calls(function), batch_size=None, num_workers=workers, **options))

    def decorator(function, **options):
        dataset = isolate.sandboxed(Calls(function), **options)
        return same(torch.utils.data.DataLoader(dataset, batch_size=None, num_workers=2))

    def fill(record, options, out):
        out.copy_(torch.tensor(json.loads(record)))

    def batcher(function):
        batches = isolate.Batcher(Calls(function), fill, shape=(len(sys.argv) - 1,), batch_size=1, num_workers=2)
        return same(json.dumps(batch.input[0].tolist()) for batch in batches)

    def in_own_sandbox():
        return isolate.sandboxed(spins, timeout=100)()

    def policy():
        getenv = ctypes.CDLL(None).getenv
        getenv.restype = ctypes.c_char_p
        return (getenv(b"OMP_WAIT_POLICY") or b"").decode()

    def protections():
        return [(access, name) for _, _, access, _, name in mappings() if "libgomp" in name]

    def deadlock():
        spins()
        (lock := threading.Lock()).acquire()
        lock.acquire()

    def outcome(function, *args, **options):
        try:
            return function(*args, **options)
        except isolate.SandboxError as error:
            return type(error).__name__

    if "USED_AT_IMPORT" in os.environ:
        work()

    if __name__ == "__main__":
        isolate.sandboxed(abs)  # so that torch's own workers survive a pool of the trainer's
"""
CHOICES = {"OMP_WAIT_POLICY": "active", "GOMP_SPINCOUNT": "300000", "KMP_BLOCKTIME": "200", "KMP_LIBRARY": "turnaround"}
#: torch's copy of libgomp, and scikit-learn's.
GNU = ["GNU", "mangled"]
each_runtime = pytest.mark.parametrize("makers", [GNU, ["LLVM"], ["Intel"]], ids=["GNU", "LLVM", "Intel"])


def runtime_of(maker):
    """The path of a runtime other than the libgomp.so.1 that torch loads."""
    if maker == "mangled":
        spec = importlib.util.find_spec("sklearn")
        paths = list(Path(spec.origin).parents[1].glob("scikit_learn.libs/libgomp-*")) if spec else []
    else:
        paths = [f"-l:{name}" for name in [ctypes.util.find_library({"LLVM": "omp", "Intel": "iomp5"}[maker])] if name]
    if not paths:
        pytest.skip(f"needs the {maker} OpenMP runtime")
    return paths[0]


def build(folder, maker):
    if maker == "GNU":
        return build_library(folder, maker, POOL, "-fopenmp")
    runtime = runtime_of(maker)
    place = [f"-Wl,-rpath,{runtime.parent}"] if maker == "mangled" else []
    return build_library(folder, maker, POOL, "-fopenmp", "-nodefaultlibs", "-x", "none", runtime, *place, "-lc")


def results(folder, makers, expressions, **changes):
    """The value of each expression in a trainer that has OpenMP's default settings, and a library for each maker."""
    defaults = {name: None for name in [*os.environ, *CHOICES] if name.startswith(("OMP_", "GOMP_", "KMP_"))}
    code = SCRIPT + "".join(f"        print(json.dumps({one}), flush=True)\n" for one in expressions)
    output = run(folder, code, *(build(folder, maker) for maker in makers), env=variables(**defaults | changes))[0]
    return [json.loads(line) for line in output.splitlines()]


@each_runtime
def test_idle_threads_sleep_in_workers_however_far_the_trainer_had_got_with_the_runtime(tmp_path, makers):
    ways = ["stock(spins)", "loader(spins)", "batcher(spins)", "decorator(spins)", "loader(in_own_sandbox)"]
    found = results(tmp_path, makers, [*ways, "[1 for _ in pools()]", *ways, "spins()", *ways, "spins()"])
    spin, sleep = [1] * len(makers), [0] * len(makers)
    assert found == [spin, sleep, sleep, sleep, sleep, spin] * 3


@each_runtime
def test_idle_threads_sleep_in_a_fresh_interpreter_whose_imports_have_started_them(tmp_path, makers):
    ways = ["stock(spins)", "loader(spins, start='fresh')", "decorator(spins, start='fresh')"]
    spin, sleep = [1] * len(makers), [0] * len(makers)
    assert results(tmp_path, makers, ways, USED_AT_IMPORT=1) == [spin, sleep, sleep]


@each_runtime
def test_teams_and_sums_stay_as_they_are(tmp_path, makers):
    ways = ["stock(work)", "loader(work)", "decorator(work)"]
    found = results(tmp_path, makers, [*ways, "[1 for _ in pools()]", *ways])
    assert found[0] == found[1] == found[2] and found[4] == found[5] == found[6]
    teams, policy_in_python = found[1]
    assert teams[-1][0] > 1 and policy_in_python is None


@pytest.mark.parametrize("maker", ["LLVM", "Intel"])
def test_a_runtime_is_not_started_before_a_worker_has_set_its_variables(tmp_path, maker):
    way = "loader(work, worker_init_fn=lambda _: os.environ.update(OMP_NUM_THREADS='3'))[0][0][0]"
    assert results(tmp_path, [maker], ["len(pools())", way]) == [1, 3]


@pytest.mark.parametrize("name", CHOICES)
def test_what_the_user_has_set_is_left_alone(tmp_path, name):
    found = results(tmp_path, GNU, ["loader(spins)", "decorator(spins)", "loader(policy)"], **{name: CHOICES[name]})
    assert found == [[1, 1], [1, 1], CHOICES[name] if name == "OMP_WAIT_POLICY" else ""]


def test_what_is_set_for_the_workers_alone_is_left_alone_too(tmp_path):
    ways = [
        "loader(spins, env={'GOMP_SPINCOUNT': '300000'})",
        "loader(spins, worker_init_fn=lambda _: os.environ.update(OMP_WAIT_POLICY='active'))",
    ]
    # torch's copy was loaded before worker_init_fn, and would not have read the variable without isolate either.
    assert results(tmp_path, GNU, ways) == [[1, 1], [0, 1]]


def test_the_trainer_and_a_sandbox_that_works_alone_are_untouched(tmp_path):
    alone = ["loader(spins, workers=0)", "loader(spins, workers=1)", "isolate.sandboxed(spins)()", "spins()"]
    assert results(tmp_path, GNU, ["loader(policy)", "policy()", *alone]) == ["passive", "", *[[1, 1]] * 4]


def test_libgomps_pages_keep_their_protection_and_a_deadlock_is_still_found(tmp_path):
    ways = [
        "len(pools())",
        "stock(lambda: (spins(), protections()))[1] == loader(lambda: (spins(), protections()))[1] != []",
        "outcome(loader, deadlock, retries=0)",
    ]
    assert results(tmp_path, GNU, ways) == [2, True, "HangError"]


def test_a_worker_starts_though_its_fork_has_lost_the_lock_of_the_list_of_libraries(tmp_path):
    ways = ["loader(spins)", "pools()[0].hold_library_list(1)", "loader(spins)", "pools()[0].hold_library_list(0)"]
    assert results(tmp_path, GNU, ways) == [[0, 0], 1, [0, 0], 0]


@pytest.mark.parametrize("changes", [{"OMP_DYNAMIC": "true"}, {"OMP_PROC_BIND": "true"}, {"OMP_THREAD_LIMIT": 1}])
def test_under_other_settings_a_worker_runs_and_keeps_its_cores(tmp_path, changes):
    cores = "(lambda: (work() and 0, sorted(os.sched_getaffinity(0))))"
    found = results(tmp_path, GNU, ["len(pools())", f"stock({cores})", f"loader({cores})"], **changes)
    assert found[1] == found[2]
