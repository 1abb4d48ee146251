"""At the end of the program, one handler stops the processes that no daemon thread uses, and nothing else does."""

import pytest
from marks import needs
from sandbox_support import run
from scripts import variables

LOGS = """
        class Logs:
            def __len__(self):
                return 100

            def __getitem__(self, index):
                self.log = getattr(self, "log", None) or open("log", "w")
                return self.log.write("x")
"""


@pytest.mark.parametrize(
    "held",
    [
        "isolate.sandboxed(Logs()); held[0]",
        "(isolate.sandboxed(lambda logs=Logs(): (yield logs[0])))(); next(held)",
        pytest.param("iter(isolate.DataLoader(Logs())); next(held)", marks=needs("torch")),
        pytest.param("iter(isolate.DataLoader(Logs(), num_workers=1)); next(held)", marks=needs("torch")),
    ],
    ids=["dataset", "stream", "loader", "loader with workers"],
)
def test_what_a_script_leaves_in_a_global_flushes_its_files_and_prints_nothing(tmp_path, held):
    assert run(tmp_path, f"{LOGS}\n        held = {held}\n") == ("", "")
    assert (tmp_path / "log").read_text().startswith("x")


def test_an_exit_handler_that_runs_after_ours_can_still_call(tmp_path):
    code = """
        import atexit
        atexit.register(lambda: print(same(-2)))
        same = isolate.sandboxed(abs)
        print(same(-1))
    """
    assert run(tmp_path, code) == ("1\n2\n", "")


@needs("torch")
def test_workers_are_left_to_the_daemon_thread_that_takes_their_batches(tmp_path):
    code = """
        import atexit, itertools, queue

        def after_ours():
            print(len({taken.get() for _ in range(20)}))
            os._exit(0)  # Python's own ending of a daemon thread inside torch may abort.

        atexit.register(after_ours)
        loader = isolate.DataLoader(range(1000), None, num_workers=1, collate_fn=lambda _: os.getpid())
        batches, taken = iter(loader), queue.Queue(1)
        threading.Thread(target=lambda: any(map(taken.put, batches)), daemon=True).start()
        taken.get()
        sys.stdout.reconfigure(line_buffering=True)
    """
    assert run(tmp_path, code) == ("1\n", "")


@needs("torch")
def test_workers_are_left_to_a_daemon_thread_that_only_waits_for_them(tmp_path):
    code = """
        loader = isolate.DataLoader(range(10), num_workers=2, collate_fn=lambda _: time.sleep(600))
        waiter = threading.Thread(target=list, args=[iter(loader)], daemon=True)
        waiter.start()
        while sys._current_frames()[waiter.ident].f_code.co_name != "wait":
            time.sleep(0.01)
        time.sleep(0.1)
    """
    assert run(tmp_path, code) == ("", "")


COUNTS = """
        import atexit, gc, itertools

        def count():
            yield from itertools.count()
"""
ENDINGS = {
    "global": "held = make(); next(held)",
    "cycle": "held = [make()]; held.append(held); next(held[0]); gc.disable(); del held",
    "fork": "held = make(); next(held); os.fork() and os.wait()",
    "late handler": "atexit.register(lambda: next(globals().setdefault('held', make())))",
    # A module that something still holds has its globals cleared, later ones first.
    "cleared modules": "gc.held = make(); next(gc.held); sys.modules_kept = list(sys.modules.values())",
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_no_half_used_generator_prints_at_the_end(tmp_path, ending):
    code = f"""
        def make():
            wrappers = isolate.sandboxed, isolate.locked("a"), isolate.locked("b", scope="machine")
            return zip(*(wrap(count)() for wrap in wrappers), isolate.sandboxed(range(9)))

        {ENDINGS[ending]}
    """
    assert run(tmp_path, COUNTS + code, env=variables(ISOLATE_LOCK_DIR=tmp_path)) == ("", "")


@pytest.mark.parametrize("scope", ["process", "machine"])
def test_a_lock_that_a_daemon_thread_holds_at_the_end_holds_up_no_finaliser(tmp_path, scope):
    code = f"""
        import queue

        class Reader:
            @isolate.locked("a", scope={scope!r})
            def __del__(self, write=os.write):
                write(1, b"closed")

        reader, steps = Reader(), isolate.locked("a", scope={scope!r})(count)()
        next(steps)
        inside = queue.Queue(1)  # The thread runs no code of this script, which would keep its globals alive.
        hold = isolate.locked("a", scope={scope!r})(sorted)
        threading.Thread(target=hold, args=[map(inside.put, range(9))], daemon=True).start()
        inside.get()
    """
    assert run(tmp_path, COUNTS + code, env=variables(ISOLATE_LOCK_DIR=tmp_path)) == ("closed", "")


@needs("torch")
def test_a_batcher_with_threads_can_be_left_anywhere_and_outlast_the_main_thread(tmp_path):
    code = """
        def batches(processor=lambda record, options, out: True):
            return iter(isolate.Batcher(range(40), processor, shape=(1,), batch_size=1, sampler="linear", lock="a"))

        def drop_in_the_pool(record, options, out):
            if record == 1:
                started.wait()
                held.clear()
                dropped.set()
            return True

        started, dropped = threading.Event(), threading.Event()
        held = [batches(drop_in_the_pool)]
        next(held[0])
        started.set()
        dropped.wait()

        left = batches()
        next(left)
        with isolate.locked("a"):
            del left

        left, late = batches(), batches()
        next(left)
        threading.Thread(target=lambda: (threading.main_thread().join(), print(len(list(late))))).start()
    """
    assert run(tmp_path, code) == ("40\n", "")
