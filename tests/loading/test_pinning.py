"""pin_memory, with an accelerator that torch takes for real. "torch" among the ways is the control."""

import gc
import logging
import multiprocessing
import os
import signal
import threading
import time
import weakref

import pytest
import torch
from accelerator import accelerated, device_of, library
from loader_support import Fault, Noisy, Numbers, Stream, flat, holdings, lists, outcomes, plain
from marks import many_workers
from processes import is_gone, wait_until
from scripts import run_script
from torch.utils import data

import isolate

pytestmark = [
    many_workers,
    pytest.mark.skipif(torch.__version__ < "2.9", reason="the accelerator needs a later torch"),
    pytest.mark.skipif(torch.cuda.is_available(), reason="torch takes one accelerator only"),
]
all_ways = pytest.mark.parametrize("way", ["torch", "loader", "install", "batcher"])
loaders = pytest.mark.parametrize("way", ["torch", "loader", "install"])
beside_torch = pytest.mark.parametrize("way", ["torch", "loader"])
PAIRS = [[number, number + 1] for number in range(0, 12, 2)]


class Own:
    """A batch with its own pin_memory(), which calls `hook` with the batch's first sample."""

    hook = bool

    def __init__(self, samples):
        self.numbers = torch.tensor(samples)

    def pin_memory(self):
        Own.hook(self.tolist()[0])
        self.numbers, self.thread = self.numbers.pin_memory(), threading.current_thread()
        return self

    def tolist(self):
        return self.numbers.tolist()


class Gate:
    """As a hook, it holds up the pinning of one batch."""

    def __init__(self, at):
        self.at, self.is_reached, self.is_open = at, threading.Event(), threading.Event()

    def __call__(self, first):
        if first == self.at:
            self.is_reached.set()
            self.is_open.wait()


def with_own(record, options, out):
    out.fill_(record)
    return True, Own([record, record + 1]) if record % 2 == 0 else None


def build(way, dataset=None, workers=2, **options):
    dataset = Numbers() if dataset is None else dataset
    options = {"batch_size": 2, "num_workers": workers, "pin_memory": True, **options}
    if way == "batcher":
        return isolate.Batcher(dataset, with_own, shape=(), **options)
    if way == "install":
        isolate.install()
    return (isolate.DataLoader if way == "loader" else data.DataLoader)(dataset, **{"collate_fn": Own, **options})


def begin(way, loader):
    return map(lambda batch: batch.extra[0], loader) if way == "batcher" else iter(loader)  # noqa: C417


def threads():
    return [thread for thread in threading.enumerate() if thread.name == "isolate-pin-memory"]


@all_ways
@accelerated
def test_a_thread_pins_ahead_for_the_device_that_was_current(way):
    pinned = []
    Own.hook = pinned.append
    torch.accelerator.set_device_index(1)
    iterator = begin(way, build(way))
    torch.accelerator.set_device_index(0)
    wait_until(lambda: sorted(pinned) == [0, 2, 4, 6])  # with no call of next()
    batches = [next(iterator)]
    wait_until(lambda: 8 in pinned)
    batches += iterator
    assert (lists(batches), sorted(pinned)) == (PAIRS, [0, 2, 4, 6, 8, 10])
    assert {device_of(batch.numbers) for batch in batches} == {1}
    assert threading.current_thread() not in {batch.thread for batch in batches}


@accelerated
def test_plain_batches_are_pinned_and_the_same_as_torchs():
    found = []
    for way in ("torch", "loader"):
        torch.manual_seed(0)
        batches = list(build(way, Noisy(), collate_fn=None, shuffle=True))
        assert all(batch[key].is_pinned() for batch in batches for key in ("index", "noise", "worker"))
        found.append(plain(batches))
    assert found[0] == found[1]
    batches = list(build("batcher", labels=range(12)))
    assert all(part.is_pinned() for batch in batches for part in batch[:3])
    assert [lists(batch[:3]) for batch in batches] == [[pair] * 3 for pair in PAIRS]


@loaders
@accelerated
def test_without_workers_the_trainer_pins(way):
    batches = list(build(way, workers=0))
    assert lists(batches) == PAIRS
    assert {(batch.thread, batch.numbers.is_pinned()) for batch in batches} == {(threading.current_thread(), True)}


@pytest.mark.parametrize("way", ["loader", "batcher"])
@accelerated
def test_there_is_a_thread_only_during_a_pinned_pass(way):
    iterator = begin(way, build(way, pin_memory=False))
    assert (next(iterator).numbers.is_pinned(), threading.active_count()) == (False, 1)
    del iterator
    before = holdings()
    iterator = begin(way, build(way))
    assert len(threads()) == 1
    assert lists(iterator) == PAIRS
    assert (threading.active_count(), holdings()) == (1, before)


@all_ways
@accelerated
def test_an_exception_is_raised_for_its_batch_and_the_pass_goes_on(way):
    Own.hook = lambda first: 1 / (first - 4)
    found = outcomes(begin(way, build(way)))
    assert type(found.pop(2)) is ZeroDivisionError
    assert found == PAIRS[:2] + PAIRS[3:]


@beside_torch
@accelerated
def test_a_workers_exception_keeps_its_place(way):
    found = outcomes(build(way, Numbers(bad=[6], fault=Fault("raise"))))
    assert type(found.pop(3)) is KeyError
    assert found == PAIRS[:3] + PAIRS[4:]


@accelerated
def test_a_stop_iteration_from_pinning_does_not_end_the_pass():
    Own.hook = lambda first: first == 4 and next(iter(()))
    assert len(outcomes(build("torch"))) == 2
    found = outcomes(build("loader"))
    assert (len(found), type(found[2])) == (6, RuntimeError)


@beside_torch
@accelerated
def test_next_does_not_wait_for_a_later_copy_and_a_timeout_loses_nothing(way):
    Own.hook = gate = Gate(at=4)
    iterator = iter(build(way, workers=1, prefetch_factor=3, timeout=0.3))
    gate.is_reached.wait()
    assert lists([next(iterator), next(iterator)]) == PAIRS[:2]
    with pytest.raises(RuntimeError, match="timed out"):
        next(iterator)
    gate.is_open.set()
    getattr(iterator, "_delivery", iterator)._timeout = 0  # A busy machine must not fail the rest.
    assert lists(iterator) == PAIRS[2:]


@all_ways
@accelerated
def test_ctrl_c_during_a_copy_loses_nothing(way):
    Own.hook = gate = Gate(at=0)
    iterator, trainer = begin(way, build(way, workers=1)), threading.get_ident()
    gate.is_reached.wait()
    signal.signal(signal.SIGINT, lambda *_: None)

    def interrupt_a_wait(number, frame):
        if frame.f_code.co_name == ("wait" if way == "torch" else "await_news"):
            signal.signal(signal.SIGINT, lambda *_: None)
            raise KeyboardInterrupt

    def press():
        while not gate.is_open.wait(0.01):
            signal.pthread_kill(trainer, signal.SIGINT)

    threading.Thread(target=press).start()
    signal.signal(signal.SIGINT, interrupt_a_wait)
    with pytest.raises(KeyboardInterrupt):
        next(iterator)
    gate.is_open.set()
    assert lists(iterator) == PAIRS


@beside_torch
@accelerated
def test_in_order_false_gives_what_is_pinned_first(way):
    may_go = multiprocessing.Event()
    iterator = iter(build(way, Numbers(bad=[0], fault=may_go.wait), in_order=False))
    first = next(iterator)
    may_go.set()
    batches = [first, *iterator]
    assert (first.tolist(), sorted(lists(batches))) == ([2, 3], PAIRS)
    assert all(batch.numbers.is_pinned() for batch in batches)


@loaders
@accelerated
def test_persistent_workers_keep_their_thread_and_leave_a_pass_behind(way):
    loader = build(way, persistent_workers=True)
    first = next(iter(loader))
    for _ in range(2):
        batches = list(loader)
        assert (lists(batches), {batch.thread for batch in batches}) == (PAIRS, {first.thread})


@pytest.mark.parametrize("way", ["loader", "batcher"])
@accelerated
def test_a_state_counts_only_delivered_batches(way):
    pinned = []
    Own.hook = pinned.append
    loader, resumed = build(way), build(way)
    iterator = begin(way, loader)
    next(iterator), next(iterator)
    wait_until(lambda: len(pinned) == 6)
    resumed.load_state_dict(loader.state_dict())
    assert (lists(begin(way, resumed)), loader.stats()["batches"]) == (PAIRS[2:], 2)


@accelerated
def test_a_state_between_persistent_passes_is_as_without_pinning():
    def second_pass(pins):
        torch.manual_seed(0)
        loader, resumed = (
            build("loader", Noisy(), collate_fn=None, persistent_workers=True, pin_memory=pins) for _ in range(2)
        )
        list(loader)
        resumed.load_state_dict(loader.state_dict())
        return plain(list(resumed))

    assert second_pass(True) == second_pass(False)


@pytest.mark.parametrize("kind", [Numbers, Stream])
@pytest.mark.parametrize("fault", ["segfault", "kill"])
@accelerated
def test_a_worker_that_dies_during_a_step_is_replaced(kind, fault, tmp_path):
    expected = lists(build("torch", kind(24)))
    loader = build("loader", kind(24, bad=[6], fault=Fault(fault, once=tmp_path / "once")))
    iterator = iter(loader)
    wait_until(lambda: (tmp_path / "once").exists())
    batches = list(iterator)
    assert (lists(batches), loader.stats()["restarts"]) == (expected, 1)
    assert all(batch.numbers.is_pinned() and batch.thread.name == "isolate-pin-memory" for batch in batches)


@accelerated
def test_bad_samples_renewals_and_ended_workers_cost_no_batch():
    assert flat(build("loader", Numbers(bad=[5]), on_crash="drop")) == [0, 1, 2, 3, 4, 6, 7, 8, 9, 10, 11]
    hanging = Numbers(4, bad=[1], fault=signal.pause)
    assert flat(build("loader", hanging, on_crash="drop", sample_timeout=0.3, retries=0)) == [0, 2, 3]
    assert flat(build("loader", Numbers(24), max_calls=4)) == list(range(24))
    iterator, found = iter(build("loader", Numbers(24))), []
    for batch in iterator:
        found += batch.tolist()
        iterator._workers[0].terminate()
    assert found == list(range(24))


@pytest.mark.parametrize("pins", [False, True])
@accelerated
def test_a_stream_that_raises_only_in_forks_still_gets_its_trial(pins):
    stream = Stream(bad=[0], fault=Fault("raise", in_forks_only=True))
    iterator = iter(build("loader", stream, workers=1, collate_fn=None, pin_memory=pins))
    slot = iterator._workers[0]._slot
    wait_until(lambda: not pins or (len(slot._outcomes) > 1 and slot.sandbox.is_readable()))
    assert lists(iterator) == PAIRS


class Addresses:
    """Notes where each batch has been in shared memory."""

    seen = []  # noqa: RUF012

    def __init__(self, samples):
        self.rows = torch.full((100_000,), float(samples[0]))

    def pin_memory(self):
        self.seen.append(inode_of(self.rows))
        return self.rows.pin_memory()


def inode_of(tensor):
    with open("/proc/self/maps") as maps:
        for span, _, _, _, inode, *_ in map(str.split, maps):
            if int(span.partition("-")[0], 16) <= tensor.data_ptr() < int(span.partition("-")[2], 16):
                return int(inode)


@accelerated
def test_a_block_is_used_again_once_its_batch_is_pinned():
    options = {"workers": 1, "prefetch_factor": 1, "collate_fn": Addresses}
    held = list(build("loader", Numbers(40), pin_memory=False, **options))
    assert len({inode_of(batch.rows) for batch in held}) == 20
    held = list(build("loader", Numbers(40), **options))
    assert [batch.unique().item() for batch in held] == list(range(0, 40, 2))
    assert len(set(Addresses.seen)) <= 2 and 0 not in Addresses.seen


@all_ways
@accelerated
def test_a_dropped_iterator_is_freed_at_once(way):
    gc.disable()
    iterator = begin(way, build(way))
    thread, workers = next(iterator).thread, holdings()[0]
    del iterator
    assert not thread.is_alive()
    wait_until(lambda: all(map(is_gone, workers)))


@pytest.mark.parametrize("collector", ["trainer", "thread"])
@accelerated
def test_a_dataset_that_holds_its_iterator_is_collected(collector):
    gc.disable()
    gate = Gate(at=2)
    if collector == "thread":
        Own.hook = lambda first: (gate(first), first == 2 and gc.collect())
    dataset = Numbers()
    dataset.iterator = iter(build("loader", dataset, workers=1, prefetch_factor=3))
    thread, workers, reference = next(dataset.iterator).thread, holdings()[0], weakref.ref(dataset)
    del dataset
    gate.is_open.set()
    while thread.is_alive():
        if collector == "trainer":  # The thread holds a worker's slot for as long as it takes in a reply.
            gc.collect()
        thread.join(0.01)
    wait_until(lambda: all(map(is_gone, workers)))
    gc.collect()
    assert reference() is None


class Logging(Numbers):
    def sample(self, index):
        logging.getLogger("dataset").warning("sample %d", index)
        return index


class Handler(logging.Handler):
    def __init__(self, emit):
        super().__init__()
        self.emit = emit
        logging.getLogger("dataset").addHandler(self)


@accelerated
def test_an_error_in_taking_in_a_reply_is_raised_by_next():
    raised = []

    def emit(record):
        if not raised:
            raised.append(record)
            raise OSError("the log is full")

    Handler(emit)
    may_go = multiprocessing.Event()
    iterator = iter(build("loader", Logging(bad=[0], fault=may_go.wait), workers=1))
    may_go.set()
    wait_until(lambda: raised)
    found = outcomes(iterator)
    assert [str(one) for one in found if isinstance(one, OSError)] == ["the log is full"]
    assert [one for one in found if not isinstance(one, OSError)] == PAIRS


def exit_code_of(work):
    process = multiprocessing.Process(target=work)
    process.start()
    process.join()
    return process.exitcode


@pytest.mark.parametrize("is_ours", [False, True])
@accelerated
def test_a_fork_waits_until_a_workers_output_is_shown(is_ours):
    stream_lock, is_writing, is_forking = threading.Lock(), threading.Event(), threading.Event()

    def emit(record):
        if threading.current_thread() is not threading.main_thread() and not is_writing.is_set():
            with stream_lock:
                is_writing.set()
                is_forking.wait()
                time.sleep(0.2)  # A fork that did not wait would come now.

    Handler(emit)
    if is_ours:
        may_go = multiprocessing.Event()
        iterator = iter(build("loader", Logging(bad=[0], fault=may_go.wait), workers=1))
        may_go.set()
        os.register_at_fork(before=is_forking.set)  # It runs before isolate's hooks.
    else:
        threading.Thread(target=emit, args=(None,)).start()
    is_writing.wait()
    assert exit_code_of(lambda: os._exit(stream_lock.locked())) == (not is_ours)
    is_forking.set()
    assert not is_ours or lists(iterator) == PAIRS


@pytest.mark.parametrize("way", ["loader", "batcher"])
@accelerated
def test_a_fork_during_a_copy_gets_a_pass_of_its_own(way):
    Own.hook = gate = Gate(at=0)
    loader = build(way, **({"persistent_workers": True} if way == "loader" else {}))
    iterator = begin(way, loader)
    gate.is_reached.wait()

    def in_fork():
        Own.hook = bool
        with pytest.raises(isolate.SandboxError, match="another process"):
            next(iterator)
        assert lists(begin(way, loader)) == PAIRS

    assert exit_code_of(in_fork) == 0
    gate.is_open.set()
    assert lists(iterator) == PAIRS


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@accelerated
def test_the_trainer_pins_once_the_thread_has_gone():
    def leave(first):
        if threading.current_thread() is not threading.main_thread():
            raise SystemExit

    Own.hook = leave
    with pytest.raises(RuntimeError, match="exited unexpectedly"):
        next(iter(build("torch")))
    batches = list(build("loader"))
    assert (lists(batches), {batch.thread for batch in batches}) == (PAIRS, {threading.current_thread()})


EXITING = """
    import atexit, threading, torch, accelerator, isolate
    is_copying, files = threading.Event(), []

    class Slow:
        def __init__(self, samples):
            self.first = samples[0]
        def pin_memory(self):
            if self.first == 1:
                is_copying.set()
                for _ in range(100):
                    torch.ones(1 << 20).pin_memory()
                print("copied")
            return self.first

    def open_file(worker):
        files.append(open("unflushed", "w"))
        files[0].write("flushed")

    def at_exit():
        print(threading.active_count(), [next(iterator) for _ in range(4)])

    accelerator.plug_in()
    atexit.register(at_exit)
    options = dict(num_workers=1, pin_memory=True, collate_fn=Slow, worker_init_fn=open_file)
    iterator = iter(isolate.DataLoader(range(20), **options))
    next(iterator)
    is_copying.wait()
"""


def test_the_exit_waits_for_a_copy_and_a_later_handler_can_go_on(tmp_path):
    library()
    done = run_script(tmp_path, EXITING)
    assert (done.stdout, done.stderr) == ("copied\n1 [1, 2, 3, 4]\n", "")
    assert (tmp_path / "unflushed").read_text() == "flushed"
