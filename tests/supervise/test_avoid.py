"""All that `avoid=` takes, and what it refuses."""

import io
from pathlib import Path

import numpy as np
import pytest
from bad_files import Counted, Files, flat, missing, samples, tried
from run_logs import start_new_run

import isolate
from isolate._supervise.avoid_list import AvoidList
from isolate._supervise.same_record import state_of

torch = pytest.importorskip("torch")
pandas = pytest.importorskip("pandas")
pyarrow = pytest.importorskip("pyarrow")
data = torch.utils.data
GIVEN = {"on_crash": missing, "start": "fork"}
MASK = np.isin(np.arange(8), [3, 7])
pytestmark = pytest.mark.filterwarnings("error:isolate")


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def avoided(avoid, dataset=None):
    found = samples(isolate.sandboxed(dataset or Files(), avoid=avoid, **GIVEN))
    return [index for index, number in enumerate(found) if number == -1]


def saved(content):
    Path("list.txt").write_bytes(content.encode() if isinstance(content, str) else content)
    return "list.txt"


FORMS = {
    "file": lambda: saved("3\n7"),
    "from Windows": lambda: saved("\ufeff3\r\n\r\n 7 \r\n"),
    "savetxt": lambda: np.savetxt("list.txt", [3, 7], header="bad 1") or Path("list.txt"),
    "header": lambda: saved('"bad index",\n"3",\n"7",\n'),
    "mask in a file": lambda: saved("bad\n" + "\n".join(map(str, MASK))),
    "open file": lambda: io.StringIO("\ufeffindex\n3\n\n7\n"),
    "binary file": lambda: io.BytesIO(b"3\n7\n"),
    "strings": lambda: ["index", "3", "", "7.0"],
    "loadtxt": lambda: np.loadtxt(io.StringIO("3\n7")),
    "0-d arrays": lambda: [np.array(3.0), torch.tensor(7)],
    "where": lambda: np.where(MASK),
    "nonzero": lambda: torch.tensor(MASK).nonzero(),
    "array mask": lambda: MASK,
    "tensor mask": lambda: torch.tensor(MASK),
    "list mask": lambda: list(MASK),
    "Series mask": lambda: pandas.Series(MASK),
    "Series": lambda: pandas.Series([3, 7], index=[0, 5], dtype="Int64"),
    "DataFrame": lambda: pandas.DataFrame({"index": [3.0, 7.0]}),
    "arrow table": lambda: pyarrow.table({"index": [3, 7]}),
    "arrow column": lambda: pyarrow.table({"index": ["3", "7"]})["index"],
    "set": lambda: {3, 7},
}


@pytest.mark.parametrize("form", FORMS)
def test_indices_as_people_have_them(form):
    assert avoided(FORMS[form]()) == [3, 7]
    assert flat(isolate.DataLoader(Files(), 8, avoid=FORMS[form](), **GIVEN)) == [0, 1, 2, -1, 4, 5, 6, -1]


def test_one_index_or_none():
    assert avoided(np.loadtxt(io.StringIO("3"))) == [3]
    assert avoided([]) == avoided(saved("")) == avoided(saved("index\n")) == avoided(np.zeros(8, bool)) == []


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: [3, 8], "has the index 8, and this Files has 8 samples"),
        (lambda: ["8"], "has the index 8"),
        (lambda: [-1], "item 1: -1 is not an index"),
        (lambda: [3, float("nan")], "item 2: nan is not an index"),
        (lambda: pandas.Series([3, None], dtype="Int64"), "is not an index"),
        (lambda: [3.5], "3.5 is not an index"),
        (lambda: np.float32([2**24 + 2]), "cannot hold exactly"),
        (lambda: ["train/3.jpg"], "'train/3.jpg' is not an index, and Files is indexed by number"),
        (lambda: ["cat"], "indexed by number"),
        (lambda: [Path("train/3.jpg")], "indexed by number"),
        (lambda: [[3, 7]], "indexed by number"),
        (lambda: MASK[:7], "has 7 entries, and this Files has 8"),
        (lambda: MASK.astype(int), "If it is a mask"),
        (lambda: [True, 3], "among True and False"),
        (lambda: pandas.DataFrame({"a": [3], "b": [7]}), "Pass the column"),
        (lambda: pandas.read_csv(io.StringIO("3\n7\n")), "read as a header"),
        (lambda: saved("3\n\n7x\n"), "list.txt, line 3: '7x' is not an index"),
        (lambda: saved("3.jpg\n7\n"), "line 1"),
        (lambda: saved(",0\n0,3\n1,7\n"), "line 2"),
        (lambda: saved("3\n1.000\n"), "line 2"),
        (lambda: saved("3\n7\n".encode("utf-16")), "not UTF-8"),
        (lambda: saved('{"format": "isolate-avoid",\n"version": }'), "not JSON, at line 2"),
        (lambda: saved('{"format": "isolate-remember", "version": 1}\n\n{"a"\n'), "damaged at line 3"),
        (lambda: saved("3") and ".", "holds no reports"),
        (lambda: 3, "avoid= takes indices"),
    ],
)
def test_anything_else_is_refused_with_its_cause(make, words):
    with pytest.raises((TypeError, ValueError), match=words):
        avoided(make())


@pytest.mark.parametrize("keys", [["a.jpg", "b.jpg"], ["0017", "0018"], [(0, 1), (1, 0)], [1017, 1018]])
def test_other_keys_than_positions(keys):
    dataset = isolate.sandboxed(dict.fromkeys(keys, 0), avoid=keys[:1], **GIVEN)
    assert [dataset[key] for key in keys] == [-1, 0]


SPLITS = {
    "lists": lambda: [Files(4, [1]), Files(4, [2], "val")],
    "no lists": lambda: [Counted(4, [1, 6]), Counted(4, [1, 6], 4)],
}
SOURCES = {
    "failures": lambda found: found,
    "paths": lambda found: [failure.report for failure in found],
    "folder": lambda found: "reports",
    "remembered": lambda found: "bad.json",
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("splits", SPLITS)
def test_failures_find_their_samples_in_any_arrangement(splits, source):
    def whole(parts):
        return data.Subset(data.ConcatDataset(parts[::-1]), range(7, -1, -1))

    make, given = SPLITS[splits], {"remember": "bad.json", "report_dir": "reports", **GIVEN}
    flat(isolate.DataLoader(data.ConcatDataset(make()), 4, num_workers=1, **given))
    avoid = SOURCES[source](isolate.failures())
    assert len(tried()) == 2
    start_new_run()
    with pytest.warns(RuntimeWarning, match=r"1 of the samples in .* are not avoided"):
        assert [avoided(avoid, part) for part in make()] == [[1], [2]]
    assert avoided(avoid, whole(make())) == [2, 5]
    for workers in (0, 1):
        found = flat(isolate.DataLoader(whole(make()), 4, num_workers=workers, avoid=avoid, **GIVEN))
        assert [index for index, number in enumerate(found) if number == -1] == [2, 5]
    assert tried() == set()


def test_failures_of_a_wrapped_subset_are_of_the_dataset_inside():
    assert avoided([], data.Subset(Files(8, [5]), [5, 0])) == [0]
    tried()
    assert (avoided(isolate.failures(), Files(8, [5])), tried()) == ([5], set())


def test_failures_that_fit_no_sample_are_not_accepted_in_silence():
    avoided([], Files(8, [1]))
    (failure,) = isolate.failures()
    assert avoided(failure) == avoided(failure.report) == [1]
    assert avoided([failure, 3]) == [1, 3]
    with pytest.warns(RuntimeWarning, match=r"no sample of this Files.*holds another record"):
        assert avoided([failure], Files(8, [], "val")) == []
    with pytest.raises(ValueError, match="belongs to another dataset"):
        avoided(failure.report, Files(9))
    dataset = isolate.sandboxed(Files(), avoid=[failure], **GIVEN)
    dataset.files.reverse()
    with pytest.warns(RuntimeWarning, match="is not avoided"):
        assert dataset[1] == 6


def test_a_scans_list_finds_its_part():
    first, second = Counted(4), Counted(4, [], 4)
    listed = AvoidList.for_dataset(second)
    listed.add(second, isolate.Failure(cause="exit", target="Counted", index=1))
    listed.save("old.json")
    listed.state = state_of(second)
    listed.save("new.json")
    assert avoided("new.json", data.ConcatDataset([first, second])) == [5]
    with pytest.raises(ValueError, match="fits several parts"):
        avoided("old.json", data.ConcatDataset([first, second]))


def test_the_list_of_a_concatenation_is_refused_when_its_parts_change_places():
    parts = [Files(4), Files(4, [], "val")]
    listed = AvoidList.for_dataset(whole := data.ConcatDataset(parts))
    listed.add(whole, isolate.Failure(cause="exit", target="ConcatDataset", index=1))
    listed.save("list.json")
    assert avoided("list.json", whole) == [1]
    with pytest.raises(ValueError, match="another dataset"):
        avoided("list.json", data.ConcatDataset(parts[::-1]))
