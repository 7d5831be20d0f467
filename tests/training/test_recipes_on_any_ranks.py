"""The promise, for what the `auto` recipes train: GFL, Muon and D-FINE. CI always runs this."""

import json

import pytest

from tests.launching import JOBS, SMALL_GRAPH, launcher, run
from tests.sample_data import write_coco
from tests.training.any_ranks import (
    assert_checkpoints_are_alike,
    assert_learns_what_one_rank_learns,
    train_on_one_rank,
    two_rank_job,
)

COMMON = ["optimizer.ema_decay=0.9", *SMALL_GRAPH]
MIXED = [f"data.augment.{key}=0.5" for key in ("mosaic", "copy_paste", "mixup", "blur")]
MIXED += ["data.augment.rotation=10", "data.augment.zoom_out=1.5", "data.augment.hue=0.05"]
MIXED += ["data.repeat_below=0.5"]
GHOST_NORM = ["model.dfine.norm=ghost", "model.ghost_size=2"]
RECIPES = {
    "gfl": ["model.type=mask_gfl", *MIXED, *COMMON],
    "muon": ["model.type=gfl", "optimizer.type=muon", "optimizer.learning_rate=2e-3", *COMMON],
    "dfine": ["model.type=dfine", *GHOST_NORM, "optimizer.clip_norm=5", *COMMON],
}
# Only without a checkpoint after each step does the host get ahead.
AS_ON_A_GPU = ["train.checkpoint_every=0", "train.xla=true"]
pytestmark = pytest.mark.lengthy


@pytest.fixture(scope="module")
def runs(tmp_path_factory, dataset, world):
    folder = tmp_path_factory.mktemp("recipes")
    write_coco(folder / "birds", [(48, 64)] * 30, seed=2, names=("dog", "bird"))
    recipes = RECIPES | {"gfl": [*RECIPES["gfl"], f"data.more=[{folder / 'birds'}]"]}

    def job(recipe, way, *settings):
        return two_rank_job(dataset, folder / recipe / way, *recipes[recipe], *settings)

    jobs = [["seed_each_rank_differently"], *(job(recipe, "two") for recipe in recipes)]
    jobs += [["run_ahead"], job("gfl", "ahead", *AS_ON_A_GPU)]
    jobs += [job("muon", "no_overlap", *AS_ON_A_GPU, "train.overlap=false")]
    run([*launcher(2), *JOBS, json.dumps(jobs)])
    for recipe, settings in recipes.items():
        train_on_one_rank(dataset, folder / recipe, settings, world)
    return folder


@pytest.mark.parametrize("way", ["two", "resumed", "ahead"])
def test_gfl_with_masks_and_mosaics_learns_what_one_rank_learns(runs, way):
    assert_learns_what_one_rank_learns(runs / "gfl", way)


@pytest.mark.parametrize("way", ["two", "resumed", "no_overlap"])
def test_muon_learns_what_one_rank_learns(runs, way):
    # Measured: 4e-5. Muon enlarges a gradient's weakest directions, and the rounding in them, up
    # to 140 times.
    assert_learns_what_one_rank_learns(runs / "muon", way, tolerance=5e-4)


@pytest.mark.parametrize("way", ["two", "resumed"])
def test_dfine_learns_what_one_rank_learns(runs, way):
    assert "statistics" in assert_learns_what_one_rank_learns(runs / "dfine", way)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_checkpoint_has_the_same_names_and_size_on_any_ranks(runs, recipe):
    assert_checkpoints_are_alike(runs / recipe)
