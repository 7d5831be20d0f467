import pytest
from hypothesis import given
from hypothesis import strategies as st

from hvd_detect.config.loading import make_config, parse_overrides
from hvd_detect.errors import InputError
from hvd_detect.training.balancing import balanced_batches
from hvd_detect.training.planning.local_batches import KeptBatch, divide_into_passes, divide_step

SMALL = st.integers(1, 6)


def divided(ranks, *overrides, **options):
    config = make_config(parse_overrides(["model.norm=ghost", *overrides]))
    return divide_step(config, ranks, **{"kept": None} | options)


@given(SMALL, st.integers(0, 9), st.integers(2, 5), SMALL, st.floats(0.2, 5))
def test_no_division_parts_a_group(ranks, spare, group, per_pass, slowness):
    total, micro_batch = (ranks + spare) * group, per_pass * group
    shares, _ = divided(ranks, f"train.global_batch={total}", f"model.ghost_size={group}")
    seconds = [slowness, *[1.0] * (ranks - 1)]
    for division in (shares, balanced_batches(shares, seconds, micro_batch, group) or shares):
        assert sum(division) == total
        for share in division:
            passes, size = divide_into_passes(share, micro_batch, group)
            assert share % group == size % group == 0
            assert size <= micro_batch and passes * size >= share


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            ["train.global_batch=8"],
            "too few for 3 ranks. Set model.ghost_size=2, train.global_batch=12",
        ),
        (["train.global_batch=14"], "such as 16"),
        (["train.batch_per_rank=[4,4,2]"], "train.batch_per_rank is 2"),
        (["train.micro_batch=2"], "train.micro_batch is 2"),
        (["model.norm=sync", "train.micro_batch=2", "train.xla=true"], "none and train.xla=false"),
    ],
)
def test_a_batch_that_a_norm_cannot_take_is_refused_with_one_that_it_can(overrides, message):
    with pytest.raises(InputError, match=message):
        divided(3, *overrides)


def test_an_elastic_job_outlives_a_host_too_many():
    assert divided(3, kept=KeptBatch(8, 4), elastic=True) == ((4, 4, 0), 4)
