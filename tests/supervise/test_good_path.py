"""With catch= or known bad samples, a batch is loaded in the plain loop until one of its own samples fails."""

import gc
import itertools
import sys
import weakref

import pytest

import isolate
from isolate._options import read_options
from isolate._state.targets import target_for
from isolate._supervise import back_off
from isolate._supervise.bad_samples import BadSamples
from isolate._supervise.subsets import inner_indices, locate

torch = pytest.importorskip("torch")
import numpy as np  # noqa: E402
from raising_datasets import Files, ManyFiles, batches_of, indices_in, raises_printing  # noqa: E402
from torch.utils.data import ConcatDataset, Subset  # noqa: E402

DROP = {"catch": OSError, "on_crash": "drop", "start": "fork"}


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(back_off, "FIRST_SECONDS", 0.01)


@pytest.mark.parametrize(("way", "kind"), [("workers", Files), ("workers", ManyFiles), ("batcher", Files)])
def test_only_the_first_batch_and_those_with_a_bad_sample_go_the_slow_way(tmp_path, way, kind):
    class Telling(kind):
        def load(self, index):
            frames = itertools.accumulate(range(8), lambda frame, _: frame.f_back, initial=sys._getframe())
            is_slow = any(frame.f_code.co_filename.endswith("catching_loader.py") for frame in frames)
            return super().load(index).fill_(index * 2 + is_slow)

    loaded = [
        divmod(one, 2) for batch in indices_in(batches_of(way, Telling(tmp_path, [9]), 4, 2, **DROP)) for one in batch
    ]
    slow = [index for index, is_slow in loaded if is_slow]
    assert slow == [0, 1, 2, 3, *[8] * (kind is ManyFiles), 10, 11, 0, 1, 2, 3, 8, 10, 11]


@pytest.mark.parametrize("retries", [0, 1])
@pytest.mark.parametrize("way", ["workers", "batcher"])
def test_an_exception_from_the_plain_loop_keeps_its_note_and_is_chained_to_nothing(tmp_path, way, retries):
    class Alone(Files):
        def load(self, index):
            assert sys.exc_info()[0] is None
            return super().load(index)

    with raises_printing(OSError, r"raised by Alone\[9\]; note: shard=1"):
        batches_of(way, Alone(tmp_path, bad=[9]), catch=OSError, retries=retries)
    assert [(one.index, one.note) for one in isolate.failures()] == [(9, {"shard": 1})]


def test_a_caught_exception_keeps_no_sample_alive():
    class Counting:
        """A sample is the number of those before it that are alive."""

        def __len__(self):
            return 16

        def __getitem__(self, index):
            gc.disable()
            made = vars(self).setdefault("made", [])
            sample = np.array([sum(one() is not None for one in made)])
            made.append(weakref.ref(sample))
            if index == 6 and not vars(self).get("has_raised"):
                self.has_raised = True
                raise OSError
            return sample

    assert [batch[0].item() for batch in isolate.DataLoader(Counting(), 4, num_workers=1, **DROP)] == [0] * 4


def nested():
    inner = ConcatDataset(
        [range(3), Subset(range(9), np.array([8, 2])), isolate.sandboxed(ConcatDataset([[0], [1, 2]]))]
    )
    return ConcatDataset([Subset(inner, torch.arange(7, -1, -1)), range(4), Subset({"a": 0, "b": 1}, ["b", "a"])])


@pytest.mark.parametrize("form", [int, np.int64, torch.tensor])
def test_a_batch_is_located_as_each_of_its_samples_is(form):
    dataset = nested()
    indices = [form(index) for index in range(-len(dataset), len(dataset))]
    assert list(inner_indices(dataset, indices)) == [locate(dataset, index)[1] for index in indices]


@pytest.mark.parametrize("avoid", [None, [2]])
@pytest.mark.parametrize("form", [int, np.int64, torch.tensor])
@pytest.mark.parametrize("is_subset", [False, True])
def test_the_quick_look_misses_no_known_sample(tmp_path, is_subset, form, avoid):
    files = Files(tmp_path, bad=[5])
    dataset = Subset(files, range(15, -1, -1)) if is_subset else files
    given = {"catch": OSError, "on_crash": lambda failure: None, "start": "fork", "avoid": avoid}
    isolate.sandboxed(files, **given)[5]
    bad_samples = BadSamples(read_options(given), target_for(dataset), is_dataset=True)
    known = [index for index in range(16) if bad_samples.known(form(index))]
    assert known == [*(avoid or ()), 10 if is_subset else 5]
    assert all(bad_samples.may_know_any([form(0), form(index)]) for index in known)
    others = [form(index) for index in range(16) if index not in known]
    assert bad_samples.may_know_any(others) == bool(is_subset and avoid)


@pytest.mark.parametrize("in_subset", [False, True])
def test_a_bad_sample_with_a_string_for_a_key_is_loaded_no_more(tmp_path, in_subset):
    class ByName(Files):
        def __getitem__(self, name):
            return self.load(int(name))

    dataset, names = ByName(tmp_path, bad=[9]), [str(index) for index in range(16)]
    loaded, sampler = (Subset(dataset, names), None) if in_subset else (dataset, names)
    loader = isolate.DataLoader(loaded, 4, sampler=sampler, num_workers=1, retries=0, **DROP)
    assert [sum(map(len, loader)) for _ in range(2)] == [15, 15]
    assert dataset.loads().count(9) == 1
