"""The ways to load a dataset with two workers. Each takes the dataset, runs one epoch and returns the samples seen."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch
from spdl.pipeline import PipelineBuilder
from torch.utils.data import BatchSampler, DataLoader, default_collate
from torchdata import nodes
from workloads import drain

import isolate

WORKERS = 2
#: The dataset of the epoch under way. Forked pools inherit it, so no task has to carry it.
_dataset = None


def stock(dataset, workers=WORKERS):
    return drain(DataLoader(dataset, dataset.batch_size, num_workers=workers))


def isolate_loader(dataset, workers=WORKERS):
    return drain(isolate.DataLoader(dataset, dataset.batch_size, num_workers=workers))


def installed(dataset):
    with isolate.install(on_crash="replace"):
        return stock(dataset)


def copy_into(record, options, out):
    out.copy_(torch.from_numpy(record))


def isolate_batcher(dataset, workers=WORKERS):
    size = dataset.batch_size
    return drain(isolate.Batcher(dataset, copy_into, shape=dataset.shape, batch_size=size, num_workers=workers))


def thrown_away(dataset):
    """The limit: the samples are computed in two processes, and go nowhere."""

    def compute(first):
        torch.set_num_threads(1)
        for index in range(first, len(dataset), WORKERS):
            dataset[index]

    processes = [multiprocessing.get_context("fork").Process(target=compute, args=(n,)) for n in range(WORKERS)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return 0 if any(process.exitcode for process in processes) else len(dataset)


def _batches(dataset):
    global _dataset
    _dataset = dataset
    return BatchSampler(range(len(dataset)), dataset.batch_size, drop_last=False)


def _load(indices):
    torch.set_num_threads(1)
    return default_collate([_dataset[index] for index in indices])


def spdl_threads(dataset, concurrency=WORKERS, executor=None):
    builder = PipelineBuilder().add_source(_batches(dataset))
    builder.pipe(_load, concurrency=concurrency, executor=executor, output_order="input")
    pipeline = builder.add_sink(2 * WORKERS).build(num_threads=WORKERS)
    with pipeline.auto_stop():
        return drain(pipeline)


def spdl_processes(dataset):
    _batches(dataset)
    with ProcessPoolExecutor(WORKERS, multiprocessing.get_context("fork")) as executor:
        executor.submit(int).result()  # It forks now, before the pipeline has threads.
        return spdl_threads(dataset, 2 * WORKERS, executor)


def torchdata_nodes(dataset, method, workers=WORKERS):
    source = nodes.IterableWrapper(_batches(dataset))
    mapper = nodes.ParallelMapper(source, _load, workers, method=method, multiprocessing_context="fork")
    return drain(nodes.Loader(mapper))


#: Of each peer's settings, the table shows the quickest.
SETTINGS = {
    "stock": {"": stock},
    "isolate.DataLoader": {"": isolate_loader},
    "isolate.install": {"": installed},
    "isolate.Batcher": {"": isolate_batcher},
    "SPDL": {"2 threads": spdl_threads, "1 thread": partial(spdl_threads, concurrency=1), "processes": spdl_processes},
    "torchdata": {
        "2 threads": partial(torchdata_nodes, method="thread"),
        "1 thread": partial(torchdata_nodes, method="thread", workers=1),
        "processes": partial(torchdata_nodes, method="process"),
    },
    "limit": {"": thrown_away},
}
