"""Lightning finds the loaders' state methods by itself."""

import json

import pytest
from marks import needs
from scripts import SUPPORT, run_python

SCRIPT = SUPPORT / "lightning_resume.py"
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
pytestmark = [needs("lightning", "torchdata"), pytest.mark.timeout(500)]


def results(folder, rank=0):
    return json.loads((folder / f"results-{rank}.json").read_text())


def test_it_goes_on_from_a_checkpoint_of_any_hook(tmp_path):
    names = ["batches", "no workers", "in a step", "validation", "limited", "stream", "batcher"]
    names += ["epochs", "persistent epochs", "two loaders", "uneven loaders"]
    run_python(tmp_path, SCRIPT, *names, status=0)
    found = results(tmp_path)
    assert {name: (set(found[name]["agree"]), found[name]["said"]) for name in names} == dict.fromkeys(
        names, ({True}, [])
    )


def test_each_of_two_ranks_goes_on_with_its_own_draws(tmp_path):
    run_python(tmp_path, *TORCHRUN, SCRIPT, "batches", "stream", "own sampler", status=0)
    for name in ("batches", "stream", "own sampler"):
        ranks = [results(tmp_path, rank)[name] for rank in range(2)]
        assert [(set(rank["agree"]), rank["said"]) for rank in ranks] == [({True}, [])] * 2
        assert not set(ranks[0]["seen"]) & set(ranks[1]["seen"])


def test_a_loader_that_is_first_imported_in_a_hook_keeps_its_options_on_two_ranks(tmp_path):
    run_python(tmp_path, *TORCHRUN, SCRIPT, "bad sample", status=0)
    assert [results(tmp_path, rank)["bad sample"]["agree"] for rank in range(2)] == [[True, True]] * 2


def test_checkpoints_that_the_loader_cannot_follow(tmp_path):
    run_python(
        tmp_path, SCRIPT, "torch's loader, then ours", "beside torchdata", "other workers", "unrepeatable", status=0
    )
    found = results(tmp_path)
    assert found["torch's loader, then ours"] == found["beside torchdata"] == {"steps": 4, "said": []}
    assert "saved with num_workers=1, and now there is num_workers=2" in found["other workers"]["said"][0]
    assert found["unrepeatable"]["steps"] == 4
    assert "starts again from its beginning" in found["unrepeatable"]["said"][0]
