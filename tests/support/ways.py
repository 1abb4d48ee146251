"""For scripts: loads a dataset in each of the ways that users do, with isolate and without."""

import multiprocessing
import sys
from concurrent.futures import ThreadPoolExecutor

import isolate


def protected(kind, **options):
    """The class as `load` needs it for the way on the command line."""
    return kind if sys.argv[1] in ("plain", "bare loader") else isolate.sandboxed(**options)(kind)


def load(dataset, count, way=None):
    way = way or sys.argv[1]
    if way == "alone":
        return [dataset[index] for index in range(count)]
    if way == "threads":
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(dataset.__getitem__, range(count)))
    if way in ("plain", "forks"):
        return _in_forks(dataset, count)
    loader = isolate.DataLoader(dataset, 2, sampler=range(count), num_workers=2 * ("0" not in way), collate_fn=list)
    return [sample for batch in loader for sample in batch]


def _in_forks(dataset, count):
    """As torch's two workers would, without the seconds that importing torch takes. None for what did not come."""
    context, samples = multiprocessing.get_context("fork"), [None] * count
    pipes = [context.Pipe(duplex=False) for _ in range(2)]

    def work(first):
        pipes[first][1].send([dataset[index] for index in range(first, count, 2)])

    workers = [context.Process(target=work, args=[first], daemon=True) for first in range(2)]
    for worker in workers:
        worker.start()
    for first, worker in enumerate(workers):
        multiprocessing.connection.wait([pipes[first][0], worker.sentinel], 2 if sys.argv[1] == "plain" else None)
        if pipes[first][0].poll():
            samples[first::2] = pipes[first][0].recv()
            worker.join()
    return samples
