"""A replacement is of the same split, and repeats no sample of its batch while another is allowed."""

import pytest
from run_logs import start_new_run

import isolate

torch = pytest.importorskip("torch")
from torch.utils import data  # noqa: E402

BAD = {1, 2, 3}
OPTIONS = {"catch": OSError, "on_crash": "replace", "retries": 0}


class Numbers:
    def __len__(self):
        return 1000

    def __getitem__(self, index):
        if index in BAD:
            raise OSError
        return int(index)


class ManyNumbers(Numbers):
    def __getitems__(self, indices):
        return [Numbers.__getitem__(self, index) for index in indices]


def load(way, kind, split, avoid=None):
    """The split is given by a Subset, or by a sampler."""
    options = {**OPTIONS, "avoid": avoid}
    if way == "isolate":
        loader = isolate.DataLoader(data.Subset(kind(), split), 8, num_workers=1, **options)
    elif way == "subset":
        loader = data.DataLoader(data.Subset(isolate.sandboxed(kind(), **options), split), 8)
    else:
        dataset = isolate.sandboxed(kind(), **options)
        loader = data.DataLoader(dataset, 8, sampler=split, num_workers=int(way == "sampler in a worker"))
    return [batch.tolist() for _ in range(2) for batch in loader]


ways = pytest.mark.parametrize("way", ["isolate", "subset", "sampler", "sampler in a worker"])
kinds = pytest.mark.parametrize("kind", [Numbers, ManyNumbers])


@ways
@kinds
def test_the_only_samples_outside_the_batch_are_taken(way, kind):
    batches = load(way, kind, list(range(11)))
    assert sorted(batches[0]) == [0, 4, 5, 6, 7, 8, 9, 10]
    assert batches[:2] == batches[2:]
    start_new_run()
    assert load(way, kind, list(range(11)), avoid=None if way == "isolate" else BAD) == batches


@ways
@kinds
def test_a_bad_index_that_comes_twice_gets_two_replacements(way, kind):
    batches = load(way, kind, [0, 1, 4, 5, 1, 6, 7, 8, 9, 10])
    assert sorted(batches[0]) == sorted(batches[2]) == [0, 4, 5, 6, 7, 8, 9, 10]


@ways
@kinds
def test_a_repeat_comes_before_another_split(way, kind):
    assert {index for batch in load(way, kind, list(range(9))) for index in batch} == {0, 4, 5, 6, 7, 8}


def test_a_sample_that_has_no_weight_is_no_replacement():
    weights = [float(index < 12) for index in range(1000)]
    sampler = data.WeightedRandomSampler(weights, 12, replacement=False, generator=torch.Generator().manual_seed(0))
    for batch in data.DataLoader(isolate.sandboxed(Numbers(), **OPTIONS), 4, sampler=sampler):
        assert len(set(batch.tolist()) & set(range(12)) - BAD) == 4
