"""What a run chooses for its global batch. Nothing here trains."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hvd_detect.distributed.placement import Placement
from hvd_detect.training.planning.batch_recipe import StepLaw
from hvd_detect.training.planning.plan import make_plan
from hvd_detect.training.planning.request import make_request
from hvd_detect.training.schedule import peak_rate
from tests.launching import PYTHON, TINY, run

IMAGES_SEEN = st.floats(100, 1e8)
BATCHES = st.integers(1, 4096)


@pytest.fixture
def plan(dataset, tmp_path):
    def plan(ranks, *overrides, config="auto_small"):
        request = make_request(config, str(dataset), None, str(tmp_path / "run"), overrides)
        return make_plan(request, [Placement(rank, "host", threads=1) for rank in range(ranks)])

    return plan


@given(IMAGES_SEEN, BATCHES, BATCHES)
def test_a_larger_batch_never_takes_more_steps_or_sees_fewer_images(images_seen, one, other):
    law = StepLaw(images_seen)
    small, large = sorted((one, other))
    assert law.steps(large) <= law.steps(small) * (1 + 1e-9)
    assert images_seen <= law.steps(small) * small * (1 + 1e-9)
    assert law.steps(small) * small <= law.steps(large) * large * (1 + 1e-9)


@given(IMAGES_SEEN)
def test_the_useful_batch_is_where_the_steps_stop_falling(images_seen):
    law = StepLaw(images_seen)
    assert law.steps(law.useful_batch) == pytest.approx(law.steps(10**9))
    assert law.steps(0.9 * law.useful_batch) > 1.01 * law.steps(10**9)


def test_a_large_set_just_trains_faster():
    law = StepLaw(118_000 * 8)
    assert law.steps(256) == law.steps(8) / 32


def test_a_small_set_trades_ranks_for_epochs_and_then_takes_fewer_images_on_each(plan, capsys):
    one, two, eight, many = (plan(ranks) for ranks in (1, 2, 8, 32))
    assert one.config.train.epochs == two.config.train.epochs
    assert 0.45 < eight.last_step / two.last_step <= 0.5
    assert 0.25 < many.last_step / two.last_step <= 0.3
    assert [each.local_batches[0] for each in (one, two, eight, many)] == [4, 4, 4, 3]
    assert eight.config.optimizer.beta2 == pytest.approx(two.config.optimizer.beta2**2, abs=1e-3)
    assert peak_rate(eight.config.optimizer, 32) > peak_rate(two.config.optimizer, 8)
    printed = capsys.readouterr()
    assert "ranks are of use" in printed.out and "a batch of 32 needs about" in printed.out
    assert "too few steps" not in printed.err


@pytest.mark.parametrize("ranks", [8, 32])
def test_one_process_at_that_global_batch_gets_the_plan_of_many_ranks(ranks, plan):
    many = plan(ranks)
    alone = plan(1, f"train.global_batch={many.global_batch}")
    assert (alone.config, alone.last_step) == (many.config, many.last_step)


def test_the_rate_stops_growing_where_the_steps_stop_falling(plan):
    large, larger = (plan(1, f"train.global_batch={batch}") for batch in (128, 512))
    assert peak_rate(large.config.optimizer, 128) == peak_rate(larger.config.optimizer, 512)


def test_what_the_user_sets_stays(plan, tmp_path):
    assert plan(32, "train.batch_per_rank=4").global_batch == 128
    assert plan(8, "optimizer.beta2=0.99").config.optimizer.beta2 == 0.99
    (tmp_path / "mine.yaml").write_text("base: auto_small\ntrain.epochs: 7")
    assert plan(8, config=str(tmp_path / "mine.yaml")).config.train.epochs == 7


def test_a_warm_up_takes_a_fair_share_of_any_run_unless_the_user_set_it(plan):
    short = plan(8, "train.steps=50", config="retinanet_r50_coco")
    assert short.config.optimizer.warmup_steps == 10
    kept = plan(8, "train.steps=50", "optimizer.warmup_steps=45", config="retinanet_r50_coco")
    assert kept.config.optimizer.warmup_steps == 45


def test_a_run_with_too_few_steps_names_a_length_that_is_enough(plan, capsys):
    short = plan(8, config="faster_rcnn_r18_small")
    warning = capsys.readouterr().err
    assert f"too few steps to learn well: {short.last_step}" in warning
    fix = re.search(r"add (train.epochs=\d+)", warning)[1]
    assert plan(8, fix, config="faster_rcnn_r18_small").last_step >= 100
    assert "too few" not in capsys.readouterr().err
    plan(4, config="retinanet_r18_small")
    assert "94, where a global batch of 16 needs about 132" in capsys.readouterr().err
    plan(1, config=TINY)
    assert "add train.steps=100" in capsys.readouterr().err


def test_data_alone_trains_auto_small(plan):
    assert plan(2, config=None).config == plan(2).config
    assert plan(2, "model.type=ssd", config=None).config.train.recipe == "fixed"


def test_a_plan_warns_of_a_key_that_its_model_does_not_read(plan, capsys):
    plan(1, "model.type=retinanet", "model.gfl.box_weight=50", config=None)
    assert "does not read model.gfl.box_weight" in capsys.readouterr().err
    plan(1, "model.gfl.box_weight=50")
    assert "does not read" not in capsys.readouterr().err


def test_planning_needs_no_tensorflow(dataset, tmp_path):
    script = """
import sys
from hvd_detect.distributed.placement import Placement
from hvd_detect.training.planning.plan import make_plan
from hvd_detect.training.planning.request import make_request
make_plan(make_request("auto_small", sys.argv[1], None, sys.argv[2], []), [Placement(0, "host", 1)])
assert "tensorflow" not in sys.modules
"""
    run([PYTHON, "-c", script, dataset, tmp_path])
