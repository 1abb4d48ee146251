"""A script for each framework, which does not name isolate, under `python` and under `python -m isolate run`."""

import json
from pathlib import Path

import pytest
from marks import needs
from scripts import run_python

SCRIPTS = Path(__file__).with_name("scripts")
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
BAD = 5


def batches(folder, name):
    return [json.loads(path.read_text()) for path in sorted(folder.glob(f"{name}-*.json"))]


def indices(ranks):
    return [round(sample[0]) for rank in ranks for batch in rank for sample in batch]


@pytest.mark.timeout(400)
@pytest.mark.parametrize(
    ("script", "dataset"),
    [
        ("torch", "Records"),
        ("ranks", "Records"),
        pytest.param("trainer", "Dataset", marks=needs("transformers", "datasets", "accelerate")),
        pytest.param("accelerate", "Records", marks=needs("accelerate")),
        pytest.param("lightning", "Records", marks=needs("lightning")),
        pytest.param("monai", "Dataset", marks=needs("monai")),
        pytest.param("pyg", "Graphs", marks=needs("torch_geometric")),
        pytest.param("stateful_loader", "Records", marks=needs("torchdata")),
    ],
)
def test_it_dies_alone_finishes_under_run_and_gives_the_same_batches(tmp_path, script, dataset):
    command = [*TORCHRUN * (script == "ranks"), SCRIPTS / f"with_{script}.py"]
    (alone := tmp_path / "alone").mkdir()
    control = run_python(alone, *command)
    assert (control.returncode != 0, batches(alone, "damaged")) == (True, [])
    assert "segmentation fault encountered in worker" in control.stderr

    result = run_python(tmp_path, "-m", "isolate", "run", "--on-crash", "replace", *command, status=0)
    sound, damaged = batches(tmp_path, "sound"), batches(tmp_path, "damaged")
    assert len(sound) == (2 if script == "ranks" else 1)
    assert sound == batches(alone, "sound")
    assert sorted(indices(sound)) == sorted([*range(16)] * 2)
    changed = {before for before, after in zip(indices(sound), indices(damaged), strict=True) if before != after}
    assert changed == {BAD}
    assert BAD not in indices(damaged)
    assert f"{dataset}[{BAD}] crashed in libfaults" in result.stderr
    assert "not protected" not in result.stderr
