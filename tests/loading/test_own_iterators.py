"""Under isolate.install, a loader that brings its own iterator gets its dataset sandboxed."""

import itertools
import os

import pytest
import torch
from loader_support import Fault, Numbers, Pids, Resumable, flat, said
from marks import many_workers, needs, with_and_without_workers
from scripts import run_code
from torch.utils import data

import isolate

pytestmark = [many_workers, pytest.mark.filterwarnings("ignore:.*set_vital")]


def stateful(*args, **kwargs):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(*args, **kwargs)


class InPlace:
    def __iter__(self):
        for indices in self.batch_sampler:
            yield self.collate_fn([self.dataset[index] for index in indices])


def test_a_class_from_after_the_call_is_covered_and_gets_its_dataset_back():
    with isolate.install(on_crash=lambda failure: -1):

        class Own(InPlace, data.DataLoader):
            pass

        loader = Own(dataset := Numbers(4, [2]), 2)
        assert flat(loader) == flat(loader) == [0, 1, -1, 3]
    assert loader.dataset is dataset
    assert "__iter__" not in vars(Own)


def test_a_tensor_stays_a_tensor():
    class Splitting(data.DataLoader):
        def __iter__(self):
            return iter(torch.split(self.dataset, 2))

    with isolate.install(on_crash="replace"):
        assert flat(Splitting(torch.arange(4))) == [0, 1, 2, 3]


def test_one_with_no_dataset_is_named_once(caplog):
    class Chain(data.DataLoader):
        def __init__(self, *loaders):
            self.loaders = loaders

        def __iter__(self):
            return itertools.chain(*self.loaders)

    with isolate.install(on_crash="drop"):
        loader = Chain(data.DataLoader(Numbers(3, [1]), num_workers=1))
        assert flat(loader) == flat(loader) == [0, 2]
    assert sum("the Chain is not protected: it has its own iterator" in message for message in said(caplog)) == 1


def test_torchs_iterator_made_directly_is_named(caplog):
    with isolate.install():
        assert flat(data.dataloader._MultiProcessingDataLoaderIter(data.DataLoader(Numbers(2), num_workers=1))) == [
            0,
            1,
        ]
    assert ["has started torch's workers itself" in message for message in said(caplog)] == [True]


def test_a_fetcher_that_the_program_has_replaced_still_runs(monkeypatch):
    def fetch(self, indices):
        return self.collate_fn([10 * self.dataset[index] for index in indices])

    monkeypatch.setattr(data._utils.fetch._MapDatasetFetcher, "fetch", fetch)
    with isolate.install(on_crash=lambda failure: -1):
        assert flat(data.DataLoader(Numbers(3, [1]), num_workers=1)) == [0, -10, 20]


def test_a_get_iterator_that_the_program_has_replaced_still_runs():
    code = """
        import isolate
        from loader_support import Numbers, data, flat
        stock = data.DataLoader._get_iterator
        data.DataLoader._get_iterator = lambda loader: (10 * batch for batch in stock(loader))
        isolate.install(on_crash=lambda failure: -1)
        print(flat(data.DataLoader(Numbers(3, [1]), num_workers=1)))
    """
    assert run_code(code).stdout == "[0, -10, 20]\n"


@needs("torchdata")
def test_a_stateful_loader_names_the_sample_and_replaces_where_it_cannot_drop(caplog):
    with isolate.install(), pytest.raises(isolate.CrashError, match=r"Numbers\[2\] crashed"):
        list(stateful(Numbers(4, [2]), 2, num_workers=1))
    with isolate.install(on_crash="drop"):
        found = flat(loader := stateful(dataset := Numbers(4, [2]), 2, num_workers=1))
        assert loader.dataset is dataset
    assert (len(found), 2 in found) == (4, False)
    assert "cannot drop" in caplog.text


@needs("torchdata")
def test_a_stateful_loader_whose_work_is_all_in_collate_fn_is_named(caplog):
    with isolate.install():
        assert (flat(stateful([1, 2], num_workers=1)), said(caplog)) == ([1, 2], [])
        assert list(stateful([1, 2], num_workers=1, collate_fn=sum)) == [1, 2]
    assert ["its work is in collate_fn" in message for message in said(caplog)] == [True]


@needs("torchdata")
def test_a_stateful_loader_without_workers_stays_in_the_process():
    with isolate.install():
        assert {int(pid) for _, pid, _ in stateful(Pids())} == {os.getpid()}


class Counter(data.IterableDataset):
    """It is its own iterator, whose state StatefulDataLoader saves in another place."""

    def __init__(self, length, bad=(), fault=None):
        self.numbers, self.given = Numbers(length, bad, fault), 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.given == len(self.numbers):
            raise StopIteration
        sample = self.numbers[self.given]
        self.given += 1
        return sample

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.given = state["given"]


@needs("torchdata")
@with_and_without_workers
@pytest.mark.parametrize("kind", [Numbers, Resumable, Counter])
def test_a_checkpoint_resumes_whether_or_not_it_was_saved_under_install(kind, workers, tmp_path):
    def checkpoint():
        loader = stateful(kind(20), 2, num_workers=workers)
        return flat(itertools.islice(loader, 3)), loader.state_dict()

    def resumed(saved, *fault):
        loader = stateful(kind(20, *fault), 2, num_workers=workers)
        loader.load_state_dict(saved[1])
        return saved[0] + flat(loader)

    expected, plain = flat(stateful(kind(20), 2, num_workers=workers)), checkpoint()
    with isolate.install(sample_timeout=60):
        protected = checkpoint()
        assert resumed(plain) == expected
        assert resumed(protected, [15], Fault(once=tmp_path / "once")) == expected
    assert (tmp_path / "once").exists()
    assert resumed(protected) == expected


@needs("monai")
def test_workers_that_are_threads_stay_threads(caplog):
    from monai.data import ThreadDataLoader

    def loader(dataset):
        return ThreadDataLoader(dataset, num_workers=1, use_thread_workers=True, collate_fn=data.default_collate)

    with isolate.install():
        assert {int(pid) for _, pid, _ in loader(Pids())} == {os.getpid()}
    assert ["its workers are threads" in message for message in said(caplog)] == [True]
    with isolate.install(on_crash=lambda failure: -1):
        assert flat(loader(Numbers(3, [1]))) == [0, -1, 2]
