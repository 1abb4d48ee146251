"""The decorator under torch's own DataLoader, however its workers start."""

import pytest
from sandbox_support import run

pytest.importorskip("torch")

TRAIN = """
    import torch
    from torch.utils.data import DataLoader, Dataset, get_worker_info

    class Scans(Dataset):
        def __len__(self):
            return 13

        @isolate.sandboxed(start="fork")
        def __getitem__(self, index):
            if index == 12:
                faults.library().segfault()
            info = get_worker_info()
            return torch.full((50_000,), index), np.full(3, index), info.id if info else 0, os.getppid()

    def epoch(loader, workers):
        batches = iter(loader)
        for first in range(0, 12, 2):
            large, small, worker, parent = next(batches)
            assert large.unique().tolist() == small.unique().tolist() == [first, first + 1]
            assert set(worker.tolist()) == {first // 2 % max(workers, 1)}
            assert (parent[0] == os.getpid()) == (workers == 0)
        try:
            next(batches)
        except isolate.CrashError as error:
            print(error.failure.index, error.failure.signal)

    if __name__ == "__main__":
        method = sys.argv[1]
        for workers, persistent in [(0, False), (2, False), (2, True)] if method == "fork" else [(1, False), (1, True)]:
            context = method if workers else None
            loader = DataLoader(
                Scans(), 2, num_workers=workers, persistent_workers=persistent, multiprocessing_context=context
            )
            for _ in range(1 + persistent):
                epoch(loader, workers)
"""


@pytest.mark.parametrize(("method", "epochs"), [("fork", 4), ("spawn", 3), ("forkserver", 3)])
def test_samples_and_crashes_come_through_workers(tmp_path, method, epochs):
    assert run(tmp_path, TRAIN, method)[0] == "12 SIGSEGV\n" * epochs
