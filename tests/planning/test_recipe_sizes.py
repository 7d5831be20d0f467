"""What auto_nano and auto_large choose, beside auto_small. Nothing here trains."""

import pytest

from hvd_detect.distributed.placement import Placement
from hvd_detect.training.planning.plan import make_plan
from hvd_detect.training.planning.request import make_request


@pytest.fixture
def plan(dataset, tmp_path):
    def plan(config, *overrides, ranks=1, data=dataset):
        request = make_request(config, str(data), None, str(tmp_path / "run"), overrides)
        return make_plan(request, [Placement(rank, "host", threads=1) for rank in range(ranks)])

    return plan


def test_the_nano_trains_longer_at_the_same_size_and_the_large_on_larger_images(plan):
    nano, small, large = (plan(f"auto_{size}").config for size in ("nano", "small", "large"))
    assert nano.data.size == small.data.size < large.data.size
    assert nano.train.epochs > 2 * small.train.epochs


def test_the_large_pays_for_more_pixels_with_fewer_epochs(plan):
    usual, larger = (plan("auto_large", f"data.size={size}").config for size in (480, 640))
    assert larger.train.epochs * 640**2 < usual.train.epochs * 480**2


def test_only_the_large_predicts_boxes_in_two_passes_unless_told_otherwise(plan):
    def passes(*words):
        return len(plan(*words).config.model.gfl.zooms)

    assert passes("auto_large") == 2
    assert passes("auto_large", "model.gfl.zooms=[1]") == 1
    assert passes("auto_large", "model.type=mask_gfl") == 1
    assert passes("auto_small") == passes("auto_nano") == 1


@pytest.mark.lengthy
def test_only_the_large_learns_masks_since_litert_has_no_mask_head(plan):
    types = [
        plan(config, data="shapes").config.model.type for config in ("auto_nano", "auto_large")
    ]
    assert types == ["gfl", "mask_gfl"]


@pytest.mark.parametrize("config", ["auto_nano", "auto_large"])
@pytest.mark.parametrize("ranks", [8, 32])
def test_one_process_at_that_global_batch_gets_the_plan_of_many_ranks(config, ranks, plan):
    many = plan(config, ranks=ranks)
    alone = plan(config, f"train.global_batch={many.global_batch}")
    assert (alone.config, alone.last_step) == (many.config, many.last_step)
    assert many.config.train.epochs > plan(config).config.train.epochs
