import json
import re

import pytest
from PIL import Image

from hvd_detect.diagnostics.benchmarking.scaling import draw, measure
from hvd_detect.diagnostics.benchmarking.steps import time_steps
from hvd_detect.diagnostics.benchmarking.tables import PARTS, scaling_table, step_table
from hvd_detect.errors import InputError
from hvd_detect.system.output_files import is_marked
from tests.launching import PYTHON, SMALL_GRAPH, TINY, run, tiny_request

BENCHMARK = [PYTHON, "-m", "hvd_detect.benchmark", f"--config={TINY}", "--steps=3"]


@pytest.mark.lengthy
def test_a_step_is_split_into_parts_that_add_up_and_nothing_is_written(dataset, world, tmp_path):
    timing = time_steps(tiny_request(dataset, tmp_path), world, steps=3, synthetic=False)
    assert sum(timing[f"{x}_seconds"] for x in PARTS) == pytest.approx(timing["step_seconds"])
    assert 0 < timing["update_seconds"] < timing["compute_seconds"]
    assert timing["images_per_second"] * timing["step_seconds"] == pytest.approx(6)
    assert "loader alone" in step_table(timing) and not any(tmp_path.iterdir())


@pytest.mark.lengthy
def test_it_launches_each_number_of_ranks_and_plots_their_efficiency(tmp_path):
    flags = ["--ranks=1,2", "--json", "train.batch_per_rank=2", "model.type=classifier"]
    printed = run([*BENCHMARK, *flags], cwd=tmp_path)
    one, two = (json.loads(line) for line in printed.splitlines() if line.startswith("{"))
    assert [(x["ranks"], x["global_batch"]) for x in (one, two)] == [(1, 2), (2, 4)]
    assert two["efficiency"] == pytest.approx(
        two["images_per_second"] / one["images_per_second"] / 2
    )
    assert two["all_reduce_seconds"] > 0 and Image.open(tmp_path / "scaling.png").width > 500


@pytest.mark.lengthy
def test_it_can_hold_the_global_batch_of_the_most_ranks(tmp_path):
    command = [*BENCHMARK, "train.batch_per_rank=2", "model.type=classifier", *SMALL_GRAPH]
    timings = measure(command, "1,2", tmp_path / "scaling.png", holds_batch=True)
    assert [(x["ranks"], x["global_batch"]) for x in timings] == [(1, 4), (2, 4)]
    assert "(update)" in scaling_table(timings, tmp_path)


def test_a_wrong_list_of_ranks_or_a_ranks_own_refusal_is_passed_on(tmp_path):
    with pytest.raises(InputError, match="such as 1,2,4"):
        measure(BENCHMARK, "1-4", tmp_path / "scaling.png")
    with pytest.raises(InputError, match=r'on 1 rank.*unknown key "sise"'):
        measure([*BENCHMARK, "sise=3"], "1", tmp_path / "scaling.png")


def test_timings_are_shown_as_tables_and_a_plot(tmp_path):
    timing = {
        "setup": "RetinaNet, on one generated batch",
        "ranks": 2,
        "global_batch": 4,
        "images_per_second": 40.0,
        "images_per_second_range": [30.0, 50.0],
        "efficiency": 0.95,
        "step_seconds": 0.1,
        "input_seconds": 0.01,
        "compute_seconds": 0.07,
        "update_seconds": 0.005,
        "all_reduce_seconds": 0.02,
        "gradient_bytes": 10**6,
        "peak_host_bytes": 10**9,
        "peak_gpu_bytes": 0,
        "loader_images_per_second": None,
    }
    assert re.search(r"^- all-reduce +20 ms, 20.0%$", step_table(timing), re.M)
    header, row, *_ = scaling_table([timing], tmp_path).splitlines()
    assert row.split() == ["2", "4", "40.0", "95%", "10%", "70%", "5%", "20%", "1.0", "GB"]
    assert len(row) == len(header)
    draw([timing], tmp_path / "scaling.png")
    assert [is_marked(path) for path in tmp_path.iterdir()] == [True]
