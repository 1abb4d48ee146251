"""At the end of the program, one handler stops the processes that no daemon thread uses, and nothing else does."""

import pytest
from marks import needs
from sandbox_support import run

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
