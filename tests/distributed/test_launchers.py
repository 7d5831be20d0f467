"""The commands as users start them, and what happens when something goes wrong."""

import json
import re

import numpy as np
import pytest

from hvd_detect.training.job import train
from tests.launching import (
    JOBS,
    SMALL_GRAPH,
    TRAIN,
    gloo,
    launcher,
    mpirun,
    records,
    run,
    tiny_request,
    train_arguments,
)

SCALED = ["train.batch_per_rank=2", "train.steps=3", "optimizer.warmup_steps=2"]
SCALED += ["optimizer.decay=none", *SMALL_GRAPH]


@pytest.fixture(scope="module")
def four_ranks(tmp_path_factory, dataset):
    """Under mpirun, each in an empty working folder of its own, with the traffic counted."""
    folder = tmp_path_factory.mktemp("four")
    monitor = {"enable": 1, "enable_output": 3, "filename": folder / "traffic"}
    flags = [word for key in monitor for word in ("--mca", f"pml_monitoring_{key}", monitor[key])]
    own_folder = 'mkdir "rank$OMPI_COMM_WORLD_RANK" && cd "rank$OMPI_COMM_WORLD_RANK" && exec "$@"'
    # Enough steps that gradients outweigh the initial broadcast.
    arguments = train_arguments(
        dataset,
        "run",
        *SCALED,
        "train.steps=40",
        "train.eval_every=40",
        "model.retinanet.group_norm=false",
        "train.checkpoint_every=0",
        "train.log_every=40",
    )
    command = [*mpirun(4), *flags, "sh", "-c", own_folder, "sh", *TRAIN, *arguments]
    return folder, run(command, cwd=folder)


def test_gradients_go_round_a_ring_under_open_mpi(four_ranks):
    folder, printed = four_ranks
    sent = np.zeros((4, 4))
    for path in folder.glob("traffic.*"):
        for source, target, size in re.findall(r"^[EI]\t(\d)\t(\d)\t(\d+)", path.read_text(), re.M):
            sent[int(source), int(target)] += int(size)
    shares = [sent[rank, (rank + 1) % 4] / sent[rank].sum() for rank in range(4)]
    print(f"share of each rank's bytes that goes to the next rank: {np.round(shares, 3)}")
    assert min(shares) > 0.85
    assert "4 ranks on 1 host, MPI ring" in printed


def test_ranks_other_than_zero_write_no_file(four_ranks):
    folder, _ = four_ranks
    written = {path.name for path in (folder / "rank0" / "run").iterdir()}
    assert written >= {"checkpoints", "config.yaml", "metrics.jsonl", "pictures", "tensorboard"}
    assert [list((folder / f"rank{rank}").iterdir()) for rank in (1, 2, 3)] == [[], [], []]


@pytest.fixture(scope="module")
def sabotaged(tmp_path_factory, dataset):
    """Two ranks train as they should, then diverge, then train with the all-reduce taken out."""
    folder = tmp_path_factory.mktemp("sabotaged")
    diverging = train_arguments(
        dataset, folder / "nan", "optimizer.learning_rate=1e30", *SMALL_GRAPH
    )
    jobs = [
        ["train", *train_arguments(dataset, folder / "sound", *SCALED)],
        ["list_modules", str(folder / "modules.json")],
        ["run_ahead"],
        ["train_until_it_fails", *diverging, "train.checkpoint_every=0"],
        ["remove_all_reduce"],
        ["train", *train_arguments(dataset, folder / "apart", *SMALL_GRAPH)],
    ]
    return folder, run([*launcher(2), *JOBS, json.dumps(jobs)], status=None)


def test_the_rate_on_two_ranks_is_twice_that_on_one(sabotaged, dataset, world, tmp_path):
    train(tiny_request(dataset, tmp_path, *SCALED), world)
    one, two = (
        [line["learning_rate"] for line in records(folder)]
        for folder in (tmp_path, sabotaged[0] / "sound")
    )
    assert one == pytest.approx([0.01 * 2 / 6 * warmth for warmth in (0.5, 1, 1)])
    assert two == pytest.approx([2 * rate for rate in one])


def test_a_yaml_config_trains_without_keras_and_without_od_api_but_for_its_flags(sabotaged):
    folder, _ = sabotaged
    modules = json.loads((folder / "modules.json").read_text())
    assert "horovod.tensorflow" in modules
    assert "keras" not in modules
    of_od_api = [name for name in modules if name.startswith("hvd_detect.od_api")]
    assert of_od_api == ["hvd_detect.od_api", "hvd_detect.od_api.flags"]


def test_without_the_all_reduce_the_replica_check_stops_the_run(sabotaged):
    folder, printed = sabotaged
    assert printed.count("step 1: the replicas have drifted apart. On rank 1") == 1
    assert re.search(r"\w+/\w+ differs from rank 0's", printed)
    assert not (folder / "apart" / "checkpoints").exists()


@pytest.mark.parametrize("start", [gloo, pytest.param(mpirun, marks=pytest.mark.lengthy)])
def test_an_exception_on_one_rank_ends_them_all(start):
    printed = run([*start(2), *JOBS, json.dumps([["crash_last_rank"]])], status=None)
    assert printed.count("ZeroDivisionError: a bug on one rank") == 1
    assert "error: rank 1 on " in printed
    assert "error: rank 0" not in printed


@pytest.mark.lengthy
def test_separate_worlds_of_one_are_refused(dataset, tmp_path):
    # Told to use Gloo, Horovod ignores mpirun, as a build without MPI does.
    command = [*mpirun(2), "env", "HOROVOD_CONTROLLER=gloo", "HOROVOD_CPU_OPERATIONS=gloo", *TRAIN]
    printed = run([*command, *train_arguments(dataset, tmp_path / "run")], status=2)
    assert printed.count("mpirun started 2 processes, but Horovod sees 1") == 1
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("slip", "message"),
    [
        ("train.step=3", 'Did you mean "train.steps"?'),
        pytest.param("--data=nowhere", "nowhere does not exist", marks=pytest.mark.lengthy),
    ],
)
def test_wrong_input_gives_one_message_and_status_two(slip, message, tmp_path):
    printed = run([*mpirun(2), *TRAIN, slip], status=2, cwd=tmp_path)
    assert printed.count(message) == 1
    assert "Traceback" not in printed
    assert list(tmp_path.iterdir()) == []


def test_a_loss_that_is_not_finite_stops_all_ranks_and_names_the_images(sabotaged):
    folder, printed = sabotaged
    assert printed.count("ranks [0, 1] stopped: step") == printed.count("is not finite") == 1
    assert len(re.findall(r"train/\d+\.png: ", printed)) == 6
    assert "NaN" not in (folder / "nan" / "metrics.jsonl").read_text()
