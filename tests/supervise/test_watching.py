"""Each bad sample reaches the trainer's logger once, with its Failure."""

import logging
import os

import pytest
from bad_files import Counted, Files, crash, flat, missing
from scripts import run_script

import isolate

torch = pytest.importorskip("torch")
data = torch.utils.data
GIVEN = {"on_crash": missing, "start": "fork"}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def watched(caplog):
    return [record.failure for record in caplog.records if hasattr(record, "failure")]


LOADERS = {
    "stock": lambda dataset, workers: data.DataLoader(isolate.sandboxed(dataset, **GIVEN), 2, num_workers=workers),
    "isolate": lambda dataset, workers: isolate.DataLoader(dataset, 2, num_workers=workers, **GIVEN),
}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", LOADERS)
def test_the_record_is_there_when_its_batch_is(caplog, kind, workers):
    loader = LOADERS[kind](Files(8, [1, 6]), workers)
    for _ in range(2):
        for number, batch in enumerate(loader):
            bad = {2 * number + at for at, sample in enumerate(batch.tolist()) if sample == -1}
            assert bad <= {failure.index for failure in watched(caplog)}
    assert sorted((type(one), one.index, one.signal) for one in watched(caplog)) == [
        (isolate.Failure, index, "SIGSEGV") for index in (1, 6)
    ]


def test_a_record_whose_batch_was_never_taken_comes_later(caplog):
    def collate(batch):
        if -1 in batch and not os.path.exists("lost"):
            open("lost", "w").close()
            os._exit(0)
        return batch

    loader = data.DataLoader(isolate.sandboxed(Files(2, [1]), **GIVEN), 2, num_workers=1, collate_fn=collate)
    (batches := iter(loader))._workers[0].join()
    del batches
    assert watched(caplog) == []
    assert flat(loader) == [0, -1]
    assert [failure.index for failure in watched(caplog)] == [1]


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_file_and_a_stream_show_it_once(tmp_path, start):
    code = f"""
    import logging, logging.handlers, isolate, torch
    from bad_files import *
    logging.basicConfig(handlers=[logging.FileHandler("log"), logging.StreamHandler()])
    class Data(Files):
        @isolate.sandboxed(on_crash=missing, start="fork")
        def __getitem__(self, index):
            return super().__getitem__(index)
    if __name__ == "__main__":
        logging.getLogger("isolate").addHandler(memory := logging.handlers.BufferingHandler(100))
        flat(torch.utils.data.DataLoader(Data(4, [1]), 2, num_workers=1, multiprocessing_context={start!r}))
        print([record.failure.label for record in memory.buffer])
    """
    result = run_script(tmp_path, code)
    assert result.stdout == "['Data[1]']\n"
    assert result.stderr.count("Data[1] crashed") == (tmp_path / "log").read_text().count("Data[1] crashed") == 1


def test_a_raised_failure_is_logged_as_information(caplog):
    caplog.set_level(logging.INFO, "isolate")
    with pytest.raises(isolate.CrashError):
        flat(data.DataLoader(isolate.sandboxed(Files(2, [1]), start="fork"), 2, num_workers=1))
    assert [(record.levelname, record.failure.index) for record in caplog.records] == [("INFO", 1)]


@pytest.mark.parametrize("kind", LOADERS)
def test_a_death_whose_sample_then_passes_has_its_failure_too(caplog, kind):
    class Once(Counted):
        def __getitem__(self, index):
            return index if os.path.exists("tries") else crash(index)

    assert flat(LOADERS[kind](Once(2), 1)) == [0, 1]
    assert [failure.delivered for failure in watched(caplog)] == [True]
