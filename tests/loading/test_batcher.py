"""isolate.Batcher: slots, batches, epochs, failures and threads."""

import itertools
import os
import pickle
import threading

import faults
import numpy as np
import pytest
import torch
from loader_support import Fault, Numbers, draws, flat, is_fresh, plain
from same_support import seed_everything
from torch.utils import data

import isolate


@pytest.fixture(params=["processes", "threads", "off"])
def mode(request, monkeypatch):
    """The arguments for each way in which it runs."""
    if request.param == "off":
        monkeypatch.setenv("ISOLATE", "off")
    return {"num_workers": 2, **({"lock": "batcher-test"} if request.param == "threads" else {})}


def fill(record, options, out):
    out.fill_(record)


def numbers(dataset=range(10), processor=fill, **given):
    return isolate.Batcher(dataset, processor, **{"shape": (), "dtype": torch.int64, "batch_size": 4, **given})


def rows(batcher):
    return [batch.input.tolist() for batch in batcher]


def test_the_processor_gets_the_record_the_options_and_its_slot(mode):
    def processor(record, options, out):
        out.copy_(torch.tensor([len(record), options["scale"]]))
        return True, record.upper()

    given = {"shape": (2,), "batch_size": 2, "options": {"scale": 5}, "labels": [7, 8, 9], **mode}
    first, last = isolate.Batcher(["a", "bb", "ccc"], processor, **given)
    assert plain(first) == plain(
        type(first)(torch.tensor([[1.0, 5], [2, 5]]), torch.tensor([0, 1]), torch.tensor([7, 8]), ["A", "BB"])
    )
    assert (last.input.tolist(), last.index.tolist(), last.label.tolist(), last.extra) == ([[3, 5]], [2], [9], ["CCC"])


def test_the_slot_is_the_memory_that_the_trainer_reads():
    def mapping_of(tensor):
        with open("/proc/self/maps") as maps:
            for span, _, _, _, inode, *_ in map(str.split, maps):
                start, end = (int(bound, 16) for bound in span.split("-"))
                if start <= tensor.data_ptr() < end:
                    return int(inode), tensor.data_ptr() - start

    for batch in isolate.Batcher(range(9), lambda *given: (True, mapping_of(given[2])), shape=20_000, batch_size=4):
        assert [mapping_of(row) for row in batch.input] == batch.extra
        assert batch.extra[0][0] != 0


@pytest.mark.parametrize("size", [3, 20_000])
def test_false_leaves_a_sample_out_and_no_slot_shows_other_data(mode, size):
    def processor(record, options, out):
        was_clear = not out.any()
        out.fill_(record)
        return (True, was_clear) if record % 3 and not 8 <= record < 12 else False

    batches = [plain(batch) for batch in numbers(range(60), processor, shape=size, labels=np.arange(60) * 2, **mode)]
    wanted = [[n for n in range(start, start + 4) if n % 3] for start in range(0, 60, 4) if start != 8]
    found = [[part[-1] for part in parts] for _, parts in batches]
    assert found == [[[[n] * size for n in kept], kept, [2 * n for n in kept], [True] * len(kept)] for kept in wanted]


@pytest.mark.parametrize(
    ("answer", "kept", "extra"),
    [
        (lambda out: None, True, None),
        (lambda out: True, True, None),
        (lambda out: out, True, None),
        (lambda out: (None, 5), True, 5),
        (lambda out: np.True_, True, None),
        (lambda out: out.sum() > 1, False, None),
        (lambda out: (False, 5), False, None),
    ],
)
def test_what_the_processor_may_return(answer, kept, extra):
    assert [batch.extra for batch in numbers([0], lambda *given: answer(given[2]))] == [[extra]] * kept


@pytest.mark.parametrize("answer", [torch.ones(3), 0, "yes", (1, 2, 3)])
def test_a_processor_that_returns_its_sample_is_told(answer):
    with pytest.raises(TypeError, match="must write its sample into `out`"):
        list(numbers([0], lambda *_: answer))


def test_a_processor_that_keeps_its_slot_cannot_change_a_batch_later():
    kept = []

    def processor(record, options, out):
        for earlier in kept[:-1]:
            earlier.fill_(-1)
        kept.append(out.fill_(record))

    batches = list(numbers(range(6), processor, shape=20_000, batch_size=1))
    assert [batch.input.unique().tolist() for batch in batches] == [[n] for n in range(6)]


def test_several_outputs_whose_shape_depends_on_the_batch_number(mode):
    def processor(record, options, out):
        out["image"].fill_(record)
        out["mask"].fill_(record % 2)
        return record != 1

    dtype = {"image": np.uint8, "mask": torch.bool}
    batcher = numbers(
        range(5), processor, shape=lambda n: {"image": (n, 2), "mask": ()}, dtype=dtype, batch_size=2, **mode
    )
    assert [plain(batch.input) for batch in batcher] == [
        plain(
            {
                "image": torch.tensor(kept, dtype=torch.uint8)[:, None, None].expand(-1, n, 2),
                "mask": torch.tensor(kept) % 2 == 1,
            }
        )
        for n, kept in enumerate([[0], [2, 3], [4]])
    ]


@pytest.mark.parametrize(
    ("labels", "wanted"),
    [
        (None, None),
        (["x", "y", "z"], ["z", "x"]),
        ([[1], [2, 3], []], [[], [1]]),
        (torch.eye(3), torch.eye(3)[[2, 0]]),
        (np.array([0.5, 1.5, 2.5], np.float32), torch.tensor([2.5, 0.5])),
    ],
)
def test_labels_of_each_kind(labels, wanted):
    (batch,) = numbers(range(3), sampler=[2, 0], labels=labels)
    assert plain(batch.label) == plain(wanted)


def test_a_dict_of_records():
    (batch,) = numbers({"a": 1, "b": 2}, sampler=["b", "a"], labels={"a": "cat", "b": "dog"})
    assert (batch.input.tolist(), batch.index, batch.label) == ([2, 1], ["b", "a"], ["dog", "cat"])


def test_length_drop_last_and_an_empty_dataset(mode):
    for batcher, sizes in [
        (numbers(**mode), [4, 4, 2]),
        (numbers(drop_last=True, **mode), [4, 4]),
        (numbers([], **mode), []),
    ]:
        assert [len(batch.index) for batch in batcher] == sizes
        assert len(batcher) == len(sizes)


def test_an_early_exit_leaves_the_next_epoch_whole(mode):
    threads = threading.active_count()
    batcher = numbers(range(40), **mode)
    assert rows(itertools.islice(batcher, 1)) == [[0, 1, 2, 3]]
    assert threading.active_count() <= threads
    assert flat(batch.input for batch in batcher) == list(range(40))


def test_it_reads_ahead_no_further_than_prefetch_factor_says(tmp_path):
    def processor(record, options, out):
        (tmp_path / str(record)).touch()

    batches = iter(numbers(range(100), processor, batch_size=1, num_workers=2, prefetch_factor=3))
    next(batches)
    del batches
    assert {int(path.name) for path in tmp_path.iterdir()} <= set(range(7))


def test_an_exception_keeps_its_type_and_the_pass_goes_on(mode):
    batches = iter(numbers(Numbers(12, [5], Fault("raise")), **mode))
    assert next(batches).index.tolist() == [0, 1, 2, 3]
    with pytest.raises(KeyError):
        next(batches)
    assert rows(batches) == [[8, 9, 10, 11]]


def test_a_stray_stop_iteration_does_not_end_the_pass_in_silence(mode):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(numbers(Numbers(12, [5], Fault("stop")), **mode))


def failing(record, options, out):
    out.fill_(record)
    if record in options["bad"]:
        options["fault"]()
    return True, draws()


def troubled(bad, fault=None, **given):
    options = {"bad": bad, "fault": fault or Fault()}
    return numbers(Numbers(12), failing, options=options, **{"num_workers": 2, "start": "fork", "seed": 1, **given})


@pytest.mark.parametrize(
    ("fault", "given", "error"),
    [
        ("segfault", {}, isolate.CrashError),
        ("deadlock", {}, isolate.HangError),
        ("spin", {"timeout": 3}, isolate.HangError),
    ],
)
def test_a_failure_in_the_processor_names_the_record(fault, given, error):
    with pytest.raises(error, match=r"(?s)^Numbers\[6\].*libfaults"):
        list(troubled([6], Fault(fault), **given))


@pytest.mark.parametrize("size", [(), (20_000,)])
@pytest.mark.parametrize(
    ("policy", "second"),
    [("drop", [4, 5, 7]), (lambda failure: 99, [4, 5, 99, 7]), (lambda failure: None, [4, 5, 7]), ("replace", None)],
)
def test_each_policy_touches_only_the_bad_sample(policy, second, size, new_failures):
    batcher = troubled([6], on_crash=policy, labels=range(100, 112), shape=size)
    for _ in range(2):  # In the second, the sample is known to be bad.
        batcher.set_epoch(0)
        batches = list(batcher)
        found = [batch.input.reshape(len(batch.index), -1).float().mean(1).tolist() for batch in batches]
        second = second or [4, 5, batches[1].index[2].item(), 7]
        assert found == [[0, 1, 2, 3], second, [8, 9, 10, 11]]
        assert 6 not in second
        assert batches[1].index.tolist() == (batches[1].label - 100).tolist() == [6 if n == 99 else n for n in second]
    assert [failure.index for failure in new_failures()] == [6]


@pytest.mark.parametrize("fault", ["segfault", "kill"])
def test_after_a_passing_death_every_batch_is_as_without_it(tmp_path, fault):
    assert plain(list(troubled([6], Fault(fault, once=tmp_path / "struck")))) == plain(list(troubled([])))
    assert (tmp_path / "struck").exists()


def test_replacements_do_not_depend_on_the_number_of_workers():
    def run(workers):
        return plain(
            list(troubled([3, 8], on_crash="replace", sampler=[3, 1, 8, 2, 5, 3], batch_size=1, num_workers=workers))
        )

    assert run(1) == run(3)


def test_avoid_and_max_calls():
    batcher = numbers(range(12), lambda *_: (True, os.getpid()), avoid=[5], on_crash="drop", max_calls=4)
    batches = list(batcher)
    assert flat(batch.index for batch in batches) == [n for n in range(12) if n != 5]
    assert len({pid for batch in batches for pid in batch.extra}) == 3


def test_a_death_in_setup_names_the_stage():
    with pytest.raises(isolate.CrashError, match="during setup="):
        list(troubled([], setup=Fault()))


class Records(Numbers):
    pass


def fails_in_forks(record, options, out):
    Fault("deadlock", in_forks_only=True)()
    return True, (is_fresh(), draws())


def test_a_processor_that_deadlocks_in_a_fork_moves_to_a_fresh_interpreter_with_the_same_draws():
    found = [batch.extra for batch in numbers(Records(8), fails_in_forks, seed=1)]
    assert found == [batch.extra for batch in numbers(range(8), lambda *_: (True, (True, draws())), seed=1)]


def test_a_decorated_dataset_passes_its_options_on():
    dataset = data.Subset(isolate.sandboxed(Numbers(9, [3]), on_crash=lambda failure: -1, start="fork"), [4, 3])
    assert rows(numbers(dataset)) == [[4, -1]]


def test_with_a_lock_threads_of_this_process_take_turns():
    def processor(record, options, out):
        out.fill_(faults.library().race(record))
        return True, (os.getpid(), threading.current_thread() is threading.main_thread())

    batches = list(numbers(range(400), processor, num_workers=4, lock="batcher-test"))
    assert flat(batch.input for batch in batches) == list(range(400))
    assert {extra for batch in batches for extra in batch.extra} == {(os.getpid(), False)}


def test_the_lock_is_the_one_that_others_take_by_its_name():
    stop, wrong = threading.Event(), []

    def other():
        while not stop.is_set():
            with isolate.locked("batcher-test"):
                wrong.append(faults.library().race(-1) != -1)
            os.sched_yield()

    thread = threading.Thread(target=other)
    thread.start()
    try:
        batcher = numbers(range(100), lambda n, _, out: out.fill_(faults.library().race(n)), lock="batcher-test")
        assert flat(batch.input for batch in batcher) == list(range(100))
    finally:
        stop.set()
        thread.join()
    assert not any(wrong)


def test_it_leaves_the_trainers_generators_alone(monkeypatch):
    seed_everything(0)
    wanted = draws()
    for off in ("", "off"):
        monkeypatch.setenv("ISOLATE", off)
        seed_everything(0)
        list(troubled([], sampler=data.RandomSampler(range(12))))
        assert draws() == wanted


def test_a_copy_by_pickle_gives_the_same(mode):
    batcher = numbers(sampler="permutation", **mode)
    assert rows(pickle.loads(pickle.dumps(batcher))) == rows(batcher)


@pytest.mark.parametrize(
    ("given", "error", "words"),
    [
        ({"dataset": iter([])}, TypeError, "use isolate.DataLoader"),
        ({"processor": None}, TypeError, r"\(record, options, out\)"),
        ({"processor": lambda record, out: None}, TypeError, r"\(record, options, out\)"),
        ({"shape": (3, -1)}, ValueError, "each size in shape="),
        ({"shape": {}}, ValueError, "at least one output"),
        ({"shape": {"a": 1}, "dtype": {"b": torch.int8}}, ValueError, "the same ones"),
        ({"dtype": str}, TypeError, "dtype must be"),
        ({"batch_size": 0}, ValueError, "batch_size must be at least 1"),
        ({"num_workers": -1}, ValueError, "num_workers"),
        ({"seed": 1.5}, TypeError, "seed"),
        ({"labels": [1]}, ValueError, "1 labels for 10 samples"),
        ({"sampler": "random"}, ValueError, "'permutation'"),
        ({"sampler": 3}, TypeError, "sampler must be"),
        ({"sampler": "label-uniform"}, ValueError, "needs labels="),
        ({"sampler": "label-distribution", "labels": [0] * 10}, ValueError, "weights="),
        ({"sampler": "label-distribution", "labels": [0] * 10, "weights": [1, 2]}, ValueError, "each of the 1 labels"),
        ({"sampler": "label-distribution", "labels": [0] * 10, "weights": {1: 1}}, ValueError, "exactly the labels"),
        ({"batch_sampler": [[0]]}, ValueError, "batch_size="),
        ({"lock": "fftw", "on_crash": "drop"}, ValueError, "on_crash= cannot work"),
        ({"on_crahs": "drop"}, TypeError, "Did you mean on_crash="),
        ({"shuffle": True}, TypeError, 'sampler="permutation"'),
    ],
)
def test_refusals(given, error, words):
    with pytest.raises(error, match=words):
        numbers(**given)
