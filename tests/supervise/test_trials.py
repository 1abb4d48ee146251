"""Stalls, first timeouts and first exceptions earn a trial in a fresh interpreter. Healthy datasets lose nothing."""

import pytest
from marks import needs
from scripts import run_script

PRELUDE = """
    import asyncio, os, queue, random, socket, sys, threading, time
    import isolate
    from isolate._process import watchdog
    from ways import load, protected

    watchdog.SUSPECT_SECONDS = (1.0, 60.0)
    with open("starts", "a") as starts:
        starts.write("x")

    def is_fork():
        return "train.py" in sys.orig_argv

    class Pool:
        def __init__(self):
            self.jobs = queue.Queue()
            threading.Thread(target=self.work, daemon=True).start()
        def work(self):
            for done in iter(self.jobs.get, None):
                done.set()
        def submit(self):
            self.jobs.put(done := threading.Event())
            return done
"""
STALLS = {
    "deadline": "while not done.wait(0.1): pass",
    "spin": "while not done.is_set(): pass",
    "sleep": "while not done.is_set(): time.sleep(0.01)",
    "event loop": "threading.Thread(target=asyncio.new_event_loop().run_forever, daemon=True).start(); done.wait()",
}
STALLING = """
    class Data:
        def __init__(self): self.pool = Pool()
        def __getitem__(self, index):
            drawn, done = random.random(), self.pool.submit()
            {}
            return index if sys.argv[1] != "alone" else drawn
"""
FRESH = "It works in a fresh interpreter"
FOUR = "[0, 1, 2, 3]\n"
with_torch = needs("torch")


def starts(folder):
    """How many fresh interpreters have imported the script."""
    return len((folder / "starts").read_text()) - 1


@pytest.mark.parametrize(
    ("stall", "way"),
    [
        *((stall, "forks") for stall in STALLS),
        ("spin", "threads"),
        pytest.param("deadline", "loader", marks=with_torch),
        pytest.param("spin", "loader 0", marks=with_torch),
    ],
)
def test_a_stall_is_cured_and_told_once(stall, way, tmp_path):
    script = """
        if __name__ == "__main__":
            print(load(protected(Data)(), 4), isolate.failures())
    """
    parts = PRELUDE, STALLING.format(STALLS[stall]), script
    done = run_script(tmp_path, *parts, words=[way])
    assert done.stdout == "[0, 1, 2, 3] []\n"
    assert done.stderr.count("stalled: it was still") == done.stderr.count(FRESH) == 1
    if way == "forks":
        assert run_script(tmp_path, *parts, words=["plain"]).stdout == f"{[None] * 4} []\n"


@pytest.mark.parametrize("stall", ["deadline", "spin"])
def test_a_stall_after_many_samples(stall, tmp_path):
    script = """
        if __name__ == "__main__":
            print(load(protected(Data)(), 60, "alone") == list(range(60)))
    """
    late = f"if index < 50: return index\n            {STALLS[stall]}"
    assert run_script(tmp_path, PRELUDE, STALLING.format(late), script, words=["late"]).stdout == "True\n"


def test_the_trial_draws_what_the_fork_would_have(tmp_path):
    script = """
        if __name__ == "__main__":
            random.seed(1)
            same = random.Random(1)
            print([*load(protected(Data)(), 3), random.random()] == [same.random() for _ in range(4)])
    """
    assert run_script(tmp_path, PRELUDE, STALLING.format(STALLS["spin"]), script, words=["alone"]).stdout == "True\n"


@with_torch
@pytest.mark.parametrize("place", ["collate_fn", "worker_init_fn", "setup"])
def test_a_stall_outside_the_samples(place, tmp_path):
    script = """
        POOL = Pool()
        def stall(value=None):
            done = POOL.submit()
            while not done.wait(0.1): pass
            return value

        if __name__ == "__main__":
            workers = sys.argv[1] != "setup"
            loader = isolate.DataLoader(range(4), num_workers=+workers, **{sys.argv[1]: stall})
            print([int(batch[0]) for batch in loader])
    """
    done = run_script(tmp_path, PRELUDE, script, words=[place])
    assert (done.stdout, done.stderr.count(FRESH)) == (FOUR, 1)


STREAM = """
    {}
    class Stream({}):
        def __init__(self): self.pool, self.passes = Pool(), 0
        def __iter__(self):
            self.passes += 1
            return (self.item(index) for index in range(4))
        def item(self, index):
            done = self.pool.submit()
            {}
            return index * self.passes

    if __name__ == "__main__":
        stream = isolate.sandboxed(Stream)()
        print([int(item) for item in {}])
"""
STREAMS = {
    "decorator": ("", "", "stream"),
    **{
        f"{workers} workers": (
            "import torch",
            "torch.utils.data.IterableDataset",
            f"isolate.DataLoader(stream, num_workers={workers})",
        )
        for workers in (0, 1)
    },
}


@pytest.mark.parametrize("way", [pytest.param(way, marks=[with_torch] * (way != "decorator")) for way in STREAMS])
@pytest.mark.parametrize("is_healthy", [False, True])
def test_a_stream_that_is_slow_to_begin(way, is_healthy, tmp_path):
    imports, base, source = STREAMS[way]
    wait = "time.sleep(0 if index else 2)" if is_healthy else STALLS["deadline"]
    done = run_script(tmp_path, PRELUDE, STREAM.format(imports, base, wait, source))
    assert (done.stdout, starts(tmp_path)) == (FOUR, 1)
    assert done.stderr == "" if is_healthy else done.stderr.count(FRESH) == 1


HEALTHY = {
    "sleeps": "time.sleep(1.5)",
    "is slow only while a cache is cold": "while os.path.getsize('starts') < 2: time.sleep(0.1)",
    "computes": "end = time.process_time() + 1.5\n            while time.process_time() < end: pass",
    "waits for a server": "ours, theirs = socket.socketpair()\n            ours.settimeout(100)\n"
    "            threading.Timer(1.5, theirs.close).start()\n            ours.recv(1)",
}


@pytest.mark.parametrize(
    ("work", "way"), [*((work, "alone") for work in HEALTHY), pytest.param("sleeps", "loader", marks=with_torch)]
)
def test_a_slow_dataset_keeps_its_fork_and_pays_for_one_start_at_most(work, way, tmp_path):
    script = f"""
    class Data:
        calls = 0
        def __getitem__(self, index):
            self.calls += 1
            {HEALTHY[work]}
            return self.calls, is_fork()

    if __name__ == "__main__":
        print(load(protected(Data)(), 2))
    """
    done = run_script(tmp_path, PRELUDE, script, words=[way])
    assert (done.stdout, done.stderr) == ("[(1, True), (2, True)]\n", "")
    assert starts(tmp_path) == (work != "waits for a server")


@pytest.mark.parametrize("options", ["retries=0", "start='fork'"])
def test_no_trial_is_made_if_the_options_forbid_it(options, tmp_path):
    script = f"""
        if __name__ == "__main__":
            try:
                protected(Data, timeout=1.5, {options})()[0]
            except isolate.HangError as error:
                print(error.failure.cause)
    """
    done = run_script(tmp_path, PRELUDE, STALLING.format(STALLS["deadline"]), script, words=["forks"])
    assert (done.stdout, starts(tmp_path)) == ("timeout\n", 0)


@pytest.mark.parametrize("way", ["forks", pytest.param("loader", marks=with_torch)])
def test_a_stall_that_meets_the_timeout_counts_against_no_sample(way, tmp_path):
    script = """
        if __name__ == "__main__":
            print(load(protected(Data, timeout=0.5)(), 4), isolate.failures())
    """
    done = run_script(tmp_path, PRELUDE, STALLING.format(STALLS["spin"]), script, words=[way])
    assert (done.stdout, done.stderr.count(FRESH)) == ("[0, 1, 2, 3] []\n", 1)


def test_only_the_first_of_like_hangs_is_tried_twice(tmp_path):
    script = """
        class Data:
            def __getitem__(self, index):
                with open("loads", "a") as loads:
                    loads.write(str(index))
                time.sleep(1000 * (index % 2))
                return index

        if __name__ == "__main__":
            print(load(protected(Data, timeout=0.3, on_crash=lambda failure: None)(), 6))
    """
    assert run_script(tmp_path, PRELUDE, script, words=["alone"]).stdout == "[0, None, 2, None, 4, None]\n"
    assert (tmp_path / "loads").read_text() == "0112345"


REFUSALS = {
    "thread": """
        import sqlite3
        class Data:
            def __init__(self): self.base = sqlite3.connect(":memory:")
            def __getitem__(self, index): return self.base.execute("select ?", [index]).fetchone()[0]
    """,
    "constructor": """
        class Data:
            def __init__(self): os.environ["RUNTIME"] = str(os.getpid())
            def __getitem__(self, index):
                if os.environ["RUNTIME"] != str(os.getpid()):
                    raise RuntimeError("the runtime was not started in this process")
                return index
    """,
}


@pytest.mark.parametrize(
    ("refusal", "way"),
    [("thread", "threads"), ("constructor", "forks"), pytest.param("constructor", "loader", marks=with_torch)],
)
def test_a_library_that_refuses_in_a_fork(refusal, way, tmp_path):
    script = """
        if __name__ == "__main__":
            print(load(protected(Data)(), 4))
    """
    done = run_script(tmp_path, PRELUDE, REFUSALS[refusal], script, words=[way])
    assert (done.stdout, done.stderr.count("isolate:"), done.stderr.count(FRESH)) == (FOUR, 1, 1)


def test_a_samples_own_exception_leaves_the_state_as_without_a_trial(tmp_path):
    script = """
        class Data:
            calls = 0
            def __getitem__(self, index):
                self.calls += 1
                raise ValueError(random.random(), self.calls)

        def errors(data):
            random.seed(1)
            for index in range(3):
                try:
                    data[index]
                except ValueError as error:
                    yield error.args
            yield random.random(), data.calls

        if __name__ == "__main__":
            print(list(errors(Data())) == list(errors(isolate.sandboxed(Data)())))
    """
    done = run_script(tmp_path, PRELUDE, script)
    assert (done.stdout, done.stderr, starts(tmp_path)) == ("True\n", "", 1)


@with_torch
def test_a_fresh_interpreter_knows_the_rank(tmp_path):
    script = """
        import torch.distributed as dist

        class Shard:
            def __getitem__(self, index):
                return f"{dist.get_rank()} of {dist.get_world_size()}" if dist.is_initialized() else "alone"

        if __name__ == "__main__":
            from torch.testing._internal.distributed.fake_pg import FakeStore
            dist.init_process_group("fake", rank=2, world_size=3, store=FakeStore())
            data = isolate.sandboxed(Shard(), start="fresh")
            print(data[0], *load(data, 1, "loader"), sep=", ")
    """
    assert run_script(tmp_path, PRELUDE, script).stdout == "2 of 3, 2 of 3\n"


def test_what_may_not_fit_a_rebuilt_handle_is_told_and_an_enum_comes_along(tmp_path):
    script = """
        import enum, sqlite3
        class Split(enum.Enum):
            TRAIN = 1

        class Data:
            def __init__(self): self.base, self.position = sqlite3.connect(":memory:"), 0
            def __getitem__(self, index): return Split.TRAIN.name

        if __name__ == "__main__":
            data = isolate.sandboxed(Data, start="fresh")()
            data.position = 5
            print(data[0])
    """
    done = run_script(tmp_path, PRELUDE, script)
    assert done.stdout == "TRAIN\n"
    assert "makes Data.base anew, which may not fit the later changes to Data.position" in done.stderr


def test_an_exception_after_a_deadlock_is_said_to_be_from_a_fresh_interpreter(tmp_path):
    script = """
        @isolate.sandboxed
        def work():
            if is_fork():
                threading.Event().wait()
            raise KeyError("not loaded")

        if __name__ == "__main__":
            work()
    """
    errors = run_script(tmp_path, PRELUDE, script, status=1).stderr
    assert "work() deadlocked in a fork, so the exception that follows is from a fresh interpreter" in errors
    assert errors.endswith("KeyError: 'not loaded'\n")
    assert FRESH not in errors


def test_a_trial_destroys_no_file(tmp_path):
    script = """
        import shutil, sqlite3
        METRICS = open("metrics", "w", buffering=1)

        class Data:
            def __init__(self):
                self.base = sqlite3.connect(":memory:")
                shutil.rmtree("labels", ignore_errors=True)
                os.mkdir("labels")
            def __getitem__(self, index):
                return open(f"labels/{index}").read()

        if __name__ == "__main__":
            data = isolate.sandboxed(Data)()
            print("header", file=METRICS)
            with open("labels/1", "w") as label:
                label.write("cat")
            try:
                data[0]
            except FileNotFoundError:
                print(data[1], open("metrics").read(), end="")
    """
    done = run_script(tmp_path, PRELUDE, script)
    assert (done.stdout, done.stderr, starts(tmp_path)) == ("cat header\n", "", 1)


def test_a_stall_is_cured_although_the_script_cannot_be_imported_again(tmp_path):
    script = """
        METRICS = open("metrics", "w", buffering=1)
        if __name__ == "__main__":
            print("header", file=METRICS)
            print(load(protected(Data)(), 4), open("metrics").read(), end="")
    """
    done = run_script(tmp_path, PRELUDE, STALLING.format(STALLS["deadline"]), script, words=["forks"])
    assert done.stdout == "[0, 1, 2, 3] header\n"


def test_a_sample_that_is_writing_a_cache_is_left_to_finish(tmp_path):
    script = """
        @isolate.sandboxed
        def words():
            if not os.path.exists("cache"):
                with open("cache", "w") as cache:
                    cache.write("one ")
                    time.sleep(2.5)
                    cache.write("two")
            return open("cache").read()

        if __name__ == "__main__":
            print(words())
    """
    assert (run_script(tmp_path, PRELUDE, script).stdout, starts(tmp_path)) == ("one two\n", 0)


def test_a_stream_that_claims_its_items_loses_none_to_a_trial(tmp_path):
    script = """
        import multiprocessing

        def shards(claimed):
            while (shard := claimed.value) < 4:
                claimed.value += 1
                time.sleep(0 if shard else 2)
                yield shard

        @isolate.sandboxed
        class Shards:
            def __init__(self): self.claimed = multiprocessing.RawValue("i")
            def __iter__(self): return shards(self.claimed)

        if __name__ == "__main__":
            print(list(Shards()))
    """
    assert run_script(tmp_path, PRELUDE, script).stdout == FOUR


def test_ctrl_c_does_not_use_the_trial_up(tmp_path):
    script = """
        if not is_fork() and len(open("starts").read()) == 2:
            os.kill(os.getppid(), 2)
            time.sleep(1000)

        if __name__ == "__main__":
            data = protected(Data)()
            try:
                data[0]
            except KeyboardInterrupt:
                print(data[1])
    """
    done = run_script(tmp_path, PRELUDE, STALLING.format(STALLS["deadline"]), script, words=["once"])
    assert (done.stdout, "after 0.5 s" in done.stderr) == ("1\n", True)
