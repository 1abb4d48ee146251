"""An exception from a sample says which sample it was, and is otherwise as it was raised."""

import errno
import json
import sys
import traceback

import pytest

import isolate

torch = pytest.importorskip("torch")
from raising_datasets import WAYS, Files, ManyFiles, batches_of, copy_into, describe, raises_printing  # noqa: E402
from torch.utils.data import ConcatDataset, IterableDataset, Subset  # noqa: E402


def printed(raised):
    return "".join(traceback.format_exception(raised.value))


def test_without_isolate_it_names_no_sample(tmp_path):
    with pytest.raises(OSError, match="cut off") as raised:
        list(torch.utils.data.DataLoader(Files(tmp_path, bad=[9]), 4))
    assert "Files[9]" not in printed(raised)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("catch", [(), ValueError])
def test_it_names_its_sample(tmp_path, way, catch):
    with pytest.raises(OSError, match="cut off") as raised:
        batches_of(way, Files(tmp_path, bad=[9]), describe=describe, catch=catch)
    error, line = raised.value, "isolate: raised by Files[9] (photo9.jpg); note: shard=1"
    assert type(error) is OSError
    if way == "stock workers":
        assert line in str(error)
    else:
        assert (error.args, error.errno, error.filename) == ((errno.EIO, "cut off"), errno.EIO, "9.jpg")
        assert str(error.__cause__).endswith(f"\n{line}")
    assert not vars(error)
    assert not isolate.failures()


@pytest.mark.parametrize("way", ["no workers", "workers", "batcher"])
def test_it_names_the_part_and_its_index(tmp_path, way):
    dataset = Subset(ConcatDataset([Files(tmp_path), Files(tmp_path, bad=[9])]), [0, 1, 25, 3])
    with raises_printing(OSError, r"raised by Files\[9\] \(photo9.jpg\)"):
        batches_of(way, dataset, describe=describe)


@pytest.mark.parametrize("way", WAYS[:-1])
def test_getitems_names_the_batch(tmp_path, way):
    with raises_printing(OSError, r"raised by the batch ManyFiles\[8, 9, 10, 11\]"):
        batches_of(way, ManyFiles(tmp_path, bad=[9]))


def test_a_function_names_its_call_also_if_the_exception_pickles_without_its_attributes():
    with raises_printing(json.JSONDecodeError, r"raised by loads\('{'\) \(text\)") as raised:
        isolate.sandboxed(json.loads, start="fork", describe=lambda _, index: "text")("{")
    assert raised.value.pos == 1


def test_an_exception_that_is_raised_again_names_only_the_latest_call():
    error = KeyError("lost")

    @isolate.sandboxed(start="fork")
    def fetch(name):
        raise error

    for name in "ab":
        with pytest.raises(KeyError) as raised:
            fetch(name)
        assert printed(raised).count("raised by") == printed(raised).count(f"raised by fetch('{name}')") == 1


@pytest.mark.skipif(sys.version_info < (3, 11), reason="it has no sandbox, so the name is in a note")
def test_a_batcher_in_threads_names_its_sample(tmp_path):
    batcher = isolate.Batcher(Files(tmp_path, bad=[9]), copy_into, shape=6, batch_size=4, lock="names")
    with raises_printing(OSError, r"raised by Files\[9\]"):
        list(batcher)


class Lines(IterableDataset):
    def __iter__(self):
        yield from range(6)
        isolate.note(shard="a.tar")
        raise OSError("cut off")


def test_a_stream_says_its_position():
    with raises_printing(OSError, r"raised by Lines.__iter__\(\), after 6 items; note: shard='a.tar'"):
        list(isolate.sandboxed(Lines()))
    for workers, whose in (0, ""), (1, " of worker 0"):
        with raises_printing(OSError, rf"Lines.__iter__\(\), at item 2 of batch 1{whose}; note: shard='a.tar'"):
            list(isolate.DataLoader(Lines(), 4, num_workers=workers))


@pytest.mark.parametrize("kind", [Files, ManyFiles])
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("options", [{}, {"catch": Exception, "on_crash": "replace"}])
def test_collate_fn_blames_no_sample(tmp_path, kind, workers, options):
    def collate(samples):
        raise OSError("cannot stack")

    with pytest.raises(OSError, match="cannot stack") as raised:
        list(isolate.DataLoader(kind(tmp_path), 4, num_workers=workers, collate_fn=collate, start="fork", **options))
    assert "raised by" not in printed(raised)
    assert not isolate.failures()


@pytest.mark.parametrize("options", [{}, {"catch": Exception, "on_crash": "replace"}])
@pytest.mark.parametrize("has_length", [True, False])
def test_an_index_error_still_ends_a_loop(tmp_path, options, has_length):
    class Counted:
        def __getitem__(self, index):
            return [10, 11, 12][index]

    if has_length:
        Counted.__len__ = lambda self: 3
    assert [sample for sample in isolate.sandboxed(Counted(), **options)] == [10, 11, 12]  # noqa: C416
    assert not isolate.failures()
