"""A loader's state as stored data: what it is made of, and what it is refused for."""

import copy
import itertools
import json
import os
import pickle
import random

import bad_files
import pytest
import stored_states
import torch
from loader_support import Noisy, Numbers, Resumable, Stream, flat
from resume_support import through_a_file
from run_logs import start_new_run
from scripts import FORMATS, run_python
from torch.utils import data

import isolate


def fill(record, options, out):
    out.fill_(record)


def batcher(dataset, size=2, **options):
    return isolate.Batcher(dataset, fill, shape=(), dtype=torch.int64, batch_size=size, **options)


def state_after(loader, batches=1):
    assert len(list(itertools.islice(loader, batches))) == batches
    return loader.state_dict()


def types_in(value):
    parts = [*value, *value.values()] if type(value) is dict else value if type(value) is tuple else []
    return {type(value)}.union(*map(types_in, parts))


@pytest.mark.parametrize("name", stored_states.LOADERS)
def test_a_state_is_plain_values_under_keys_that_do_not_change(name):
    make, count = stored_states.LOADERS[name]
    unused, state = make().state_dict(), state_after(make(), count)
    assert types_in(state) <= {dict, tuple, str, int, bool, type(None)}
    assert (state["format"], state["version"], state["batches"]) == ("isolate-loader-state", 1, count)
    assert (state.keys(), state["sampler"].keys()) == (unused.keys(), unused["sampler"].keys())
    assert through_a_file(state) == state


@pytest.mark.parametrize("name", stored_states.LOADERS)
def test_a_state_of_version_1_still_resumes(name):
    stored = json.loads((FORMATS / "loader-states-1.json").read_text())[name]
    loader = stored_states.LOADERS[name][0]()
    loader.load_state_dict(stored["state"])
    assert stored_states.rest_of(iter(loader)) == stored["rest"]


def test_a_state_does_not_grow_with_the_dataset_or_change_later():
    small, large = (isolate.DataLoader(Numbers(length), 4, shuffle=True, num_workers=1) for length in (100, 1_000_000))
    batches = iter(large)
    next(batches)
    kept = copy.deepcopy(state := large.state_dict())
    next(batches)
    assert state == kept != large.state_dict()
    assert len(pickle.dumps(state)) < len(pickle.dumps(state_after(small))) + 100


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"num_workers": 2}, "saved with num_workers=1, and now there is num_workers=2"),
        ({"num_workers": 0}, "build the loader with num_workers=1"),
        ({"batch_size": 4}, "saved with batch_size=2"),
        ({"persistent_workers": True}, "persistent_workers=False"),
        (
            {"dataset": bad_files.Files(9)},
            "another dataset: it is for a Files with 8 samples, and this is a Files with 9",
        ),
        ({"dataset": Numbers(8)}, "another dataset: it is for a Files with 8 samples, and this is a Numbers"),
        ({"dataset": Stream(8)}, "another dataset"),
    ],
)
def test_the_state_of_a_loader_that_was_built_otherwise_is_refused(other, message):
    arguments = {"dataset": bad_files.Files(8), "batch_size": 2, "num_workers": 1}
    state = state_after(isolate.DataLoader(**arguments))
    with pytest.raises(ValueError, match=message):
        isolate.DataLoader(**arguments | other).load_state_dict(state)


@pytest.mark.parametrize("make", [isolate.DataLoader, batcher])
def test_another_split_of_one_length_is_refused_unless_the_user_insists(make):
    first, second = (make(data.Subset(Numbers(8), half), 2) for half in ([0, 1, 2, 3], [4, 5, 6, 7]))
    state = state_after(first)
    with pytest.raises(ValueError, match=r'lists other records.* first `del state\["dataset"\]`'):
        second.load_state_dict(state)
    del state["dataset"]
    second.load_state_dict(state)
    assert len(list(second)) == 1


def test_other_files_are_refused_and_a_folder_that_has_moved_is_not():
    state = state_after(isolate.DataLoader(bad_files.Files(split="/scratch/1"), 2))
    (moved := isolate.DataLoader(bad_files.Files(split="/scratch/2"), 2)).load_state_dict(state)
    assert flat(moved) == [2, 3, 4, 5, 6, 7]
    (other := bad_files.Files()).files.reverse()
    with pytest.raises(ValueError, match="lists them in another order"):
        isolate.DataLoader(other, 2).load_state_dict(state)


class Table(Numbers):
    def __init__(self, rows):
        super().__init__(len(rows))
        self.rows = rows


@pytest.mark.parametrize("kind", ["folders", "pandas", "datasets"])
def test_records_in_another_order_are_refused(kind):
    def make(seed):
        rows = [f"/data/scan{number}/image.nii" for number in random.Random(seed).sample(range(40), 40)]
        if kind == "pandas":
            rows = pytest.importorskip(kind).DataFrame({"path": rows, "label": 1})
        elif kind == "datasets":
            rows = pytest.importorskip(kind).Dataset.from_dict({"x": range(40)}).shuffle(seed)
        return isolate.DataLoader(Table(rows), 2)

    make(1).load_state_dict(state := make(1).state_dict())
    with pytest.raises(ValueError, match="lists them in another order"):
        make(2).load_state_dict(state)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda state: "checkpoint.pt", TypeError, "not a str"),
        (lambda state: {"model": {}, "loader": state}, ValueError, "Its keys are 'model', 'loader'"),
        (lambda state: state | {"version": 2}, ValueError, "has version 2.* Upgrade"),
        (lambda state: {key: state[key] for key in state if key != "workers"}, ValueError, "damaged"),
        (lambda state: {key: state[key] for key in state if key != "turn"}, ValueError, "damaged"),
        (lambda state: state_after(batcher(Numbers())), ValueError, "that of an isolate.Batcher"),
    ],
)
def test_what_is_no_state_of_this_loader_is_named(change, error, message):
    loader = isolate.DataLoader(Numbers(), 2)
    with pytest.raises(error, match=message):
        loader.load_state_dict(change(state_after(loader)))


class Cursor:
    def __init__(self, place):
        self.place = place


class WithObject(Resumable):
    def state_dict(self):
        return {"cursor": Cursor(self.state["given"]), "seen": torch.ones(2)}

    def load_state_dict(self, state):
        self.state = {"given": state["cursor"].place}


def test_a_class_in_a_state_must_be_allowed_as_for_torch_load():
    first, second = (isolate.DataLoader(WithObject(200), 20, num_workers=1) for _ in "ab")
    state = through_a_file(state_after(first, 7))
    with pytest.raises(ValueError, match=r"test_loader_states.Cursor.* torch.serialization.add_safe_globals"):
        second.load_state_dict(state)
    torch.serialization.add_safe_globals([Cursor])
    second.load_state_dict(state)
    assert flat(second) == list(range(140, 200))


class Acts:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_loading_a_state_calls_no_function_that_it_names(tmp_path):
    loader = isolate.DataLoader(Noisy(), 2, num_workers=1)
    state = state_after(loader)
    nested = pickle.dumps({"Rng random 1": pickle.dumps(Acts(tmp_path / "made"))})
    with pytest.raises(ValueError, match=r"posix\.mkdir"):
        loader.load_state_dict(state | {"workers": (state["workers"][0] | {"snapshot": nested.decode("latin-1")},)})
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("make", [isolate.DataLoader, batcher])
def test_a_copy_keeps_a_state_that_waits(make):
    loader = make(Numbers(8), 2)
    loader.load_state_dict(state_after(make(Numbers(8), 2), 3))
    assert [len(list(one)) for one in (pickle.loads(pickle.dumps(loader)), copy.deepcopy(loader), loader)] == [1] * 3


def test_set_epoch_keeps_batchers_position_only_for_that_epoch():
    first = batcher(Numbers(8), sampler="permutation")
    first.set_epoch(3)
    state = state_after(first)
    for epoch, batches in (3, 3), (4, 4):
        (second := batcher(Numbers(8), sampler="permutation")).load_state_dict(state)
        second.set_epoch(epoch)
        assert (len(list(second)), second.epoch) == (batches, epoch + 1)


def test_batcher_in_threads_resumes():
    first, second = (batcher(Numbers(12), sampler="permutation", lock="resume", num_workers=2) for _ in "ab")
    batches = iter(first)
    next(batches)
    second.load_state_dict(first.state_dict())
    assert flat(batch.input for batch in second) == flat(batch.input for batch in batches)


@pytest.mark.parametrize("make", [isolate.DataLoader, batcher])
def test_a_state_has_the_bad_samples_so_that_they_are_not_loaded_again(make, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = make(bad_files.Files(bad=[1]), 2, num_workers=1, on_crash="drop", start="fork")
    state = through_a_file(state_after(first, 2))
    assert bad_files.tried() == {"train/1.jpg"}
    start_new_run()
    second = make(bad_files.Files(bad=[1]), 2, num_workers=1, on_crash="drop", start="fork")
    second.load_state_dict(state)
    assert [len(list(second)) for _ in "ab"] == [2, 4]
    assert (bad_files.tried(), second.stats()["bad_samples"], second.stats()["samples"]) == (set(), 1, 11)


def test_under_isolate_off_a_dataloader_says_that_it_starts_again(monkeypatch):
    kept = state_after(isolate.DataLoader(Numbers(8), 2))
    monkeypatch.setenv("ISOLATE", "off")
    for state in kept, state_after(isolate.DataLoader(Numbers(8), 2)):
        loader = isolate.DataLoader(Numbers(8), 2)
        with pytest.warns(RuntimeWarning, match="starts from its beginning: under ISOLATE=off"):
            loader.load_state_dict(state)
            assert len(list(loader)) == 4


class KeepsItsIterator(isolate.DataLoader):
    """As timm's and ultralytics' loaders do."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.batches = super().__iter__()

    def __iter__(self):
        return itertools.islice(self.batches, len(self))


class HasItsOwnIterator(isolate.DataLoader):
    def __iter__(self):
        return iter(self.batch_sampler)


@pytest.mark.parametrize("kind", [KeepsItsIterator, HasItsOwnIterator])
def test_a_subclass_that_cannot_take_a_state_says_so(kind):
    state, loader = state_after(kind(Numbers(8), 2)), kind(Numbers(8), 2)
    with pytest.warns(RuntimeWarning, match="is not applied"):
        loader.load_state_dict(state)
        assert len(list(loader)) == 4


RANKS = """
import itertools, json, warnings, torch, isolate
from loader_support import Numbers, Stream, flat
from resume_support import Positioned

torch.distributed.init_process_group("gloo")
makers = [
    lambda: isolate.DataLoader(Numbers(24), 2, sampler=torch.utils.data.DistributedSampler(range(24)), num_workers=1),
    lambda: isolate.DataLoader(Numbers(24), 2, shuffle=True),
    lambda: isolate.DataLoader(Numbers(24), 2, sampler=Positioned()),
    lambda: isolate.DataLoader(Stream(24), 2),
]
found = []
for make in makers:
    first, second = make(), make()
    getattr(first.sampler, "set_epoch", int)(3)
    batches = iter(first)
    next(batches)
    torch.distributed.broadcast_object_list(states := [first.state_dict()])
    with warnings.catch_warnings(record=True) as caught:
        try:
            second.load_state_dict(states[0])
            found.append([flat(second) == flat(batches), [str(one.message) for one in caught]])
        except ValueError as error:
            found.append(str(error))
with open(f"rank-{torch.distributed.get_rank()}.json", "w") as file:
    json.dump([found, states[0]], file)
"""


def test_rank_0s_state_gives_another_rank_its_place_or_is_refused(tmp_path):
    (tmp_path / "train.py").write_text(RANKS)
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
    ]
    run_python(tmp_path, *torchrun, "train.py", status=0)
    (first, state), (second, _) = (json.loads((tmp_path / f"rank-{rank}.json").read_text()) for rank in range(2))
    assert first == [[True, []]] * 4
    assert second[0][0] is True
    assert "rank 1 has loaded the loader's state of rank 0" in second[0][1][0]
    assert all("it is another rank's" in refusal for refusal in second[1:])
    with pytest.raises(ValueError, match="start the job with 2 ranks"):
        isolate.DataLoader(Stream(24), 2).load_state_dict(state)
