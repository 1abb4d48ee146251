"""Two ranks under torchrun, on the loopback address: plain DDP, Lightning and Accelerate."""

import functools
import json
import socket
import subprocess
import sys

import pytest
from loader_ranks import BAD, EPOCHS, LENGTH
from marks import needs
from scripts import SUPPORT, variables

pytestmark = pytest.mark.timeout(600)
in_one_job = pytest.mark.xdist_group("protected")


@pytest.fixture(scope="module")
def torchrun(tmp_path_factory):
    """Runs each job once. The tests of one job are in one xdist group, so that they share the run."""

    @functools.cache
    def run(job):
        folder = tmp_path_factory.mktemp(job)
        with socket.create_server(("127.0.0.1", 0)) as spare:
            port = spare.getsockname()[1]
        command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
        command += [f"--master-port={port}", "--local-addr=127.0.0.1", SUPPORT / "loader_ranks.py", job, folder]
        env = variables(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS=1)
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen(command, env=env, cwd=folder, **output) as launcher:
            try:
                log = launcher.communicate(timeout=540)[0]
            finally:
                launcher.terminate()  # Unlike a kill, this has it stop its ranks.
        return launcher.returncode, log, [json.loads(path.read_text()) for path in sorted(folder.glob("?.json"))]

    return run


def results(torchrun, part, name):
    status, log, ranks = torchrun("protected")
    assert status == 0, log
    return [rank[part][name] for rank in ranks]


def assert_in_step(healthy, troubled):
    assert healthy["steps"] == troubled["steps"] == EPOCHS * LENGTH // 6
    assert healthy["weights"] == troubled["weights"]
    assert len(healthy["samples"]) == len(troubled["samples"]) == EPOCHS * LENGTH // 2
    assert healthy["samples"][: LENGTH // 2] != healthy["samples"][LENGTH // 2 :]
    assert not set(troubled["samples"]) & set(BAD)
    assert troubled["failures"]
    assert not healthy["failures"]
    for index, rank, report in troubled["failures"]:
        assert (index in BAD, rank, "rank 1" in report) == (True, 1, True)


def test_control_with_the_stock_loader_one_ranks_crash_ends_the_job(torchrun):
    status, log, ranks = torchrun("stock")
    assert (status != 0, ranks) == (True, [])
    assert "segmentation fault encountered in worker" in log


@pytest.mark.parametrize("name", ["loader", "no workers", "batcher", "decorator"])
@in_one_job
def test_ranks_finish_in_step_and_reports_name_the_rank(torchrun, name):
    assert_in_step(*results(torchrun, "plain_torch", name))


@in_one_job
def test_drop_warns_that_ranks_may_fall_out_of_step(torchrun):
    for found in results(torchrun, "plain_torch", "warnings"):
        assert [len(found[name]) for name in ("loader", "batcher", "replace")] == [1, 1, 0]
        assert "a step behind" in found["loader"][0]


@needs("lightning")
@pytest.mark.parametrize("name", ["passed", "from the hook", "inherited options", "batcher"])
@in_one_job
def test_lightning_shards_the_loader_and_our_options_survive(torchrun, name):
    assert_in_step(*results(torchrun, "with_lightning", name))


@needs("accelerate")
@pytest.mark.parametrize("name", ["prepared", "put back", "decorated"])
@in_one_job
def test_the_protection_lasts_through_accelerate(torchrun, name):
    assert_in_step(*results(torchrun, "with_accelerate", name))
