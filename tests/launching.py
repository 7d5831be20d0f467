"""Starts real processes under real launchers, and reads the runs that they leave."""

import importlib
import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from hvd_detect.config.loading import make_config, parse_overrides, read_settings
from hvd_detect.horovod_build.toolchain import find_mpi
from hvd_detect.models.registry import resolve_model
from hvd_detect.training.planning.request import make_request

ROOT = Path(__file__).parent.parent
TINY = str(ROOT / "tests" / "tiny.yaml")
PYTHON = sys.executable
TRAIN = [PYTHON, "-m", "hvd_detect.train"]
EVALUATE = [PYTHON, "-m", "hvd_detect.evaluate"]
JOBS = [PYTHON, "-m", "tests.jobs"]
# What it takes for the tiny Mask R-CNN to learn the rectangles.
LEARN = ["optimizer.type=adamw", "train.steps=150", "train.batch_per_rank=4", "train.log_every=50"]
LEARN += ["train.eval_every=75", "train.checkpoint_every=25", "train.keep_checkpoints=2"]
LEARN += ["optimizer.learning_rate=0.01", "model.type=mask_rcnn", "model.pyramid.min_level=3"]
LEARN += ["model.box_head.samples=16", "model.box_head.width=64", "model.anchors.size=2.5"]
LEARN += ["model.box_head.stride_16_size=64"]
# Building the graph is most of a tiny run's time.
SMALL_GRAPH = ["model.norm=frozen", "model.frozen_stages=4"]
# The models of auto_nano and auto_large, as small as they go.
NANO = ["model.type=gfl", "model.backbone=mobilenet_v2", "model.backbone_width=64"]
NANO += ["model.depth_multiplier=0.25", "model.timm_backbone=true", *SMALL_GRAPH]
NANO += ["model.gfl.norm=ghost", "model.ghost_size=2"]
LARGE = ["model.type=mask_gfl", "model.backbone=dinov2_small_adapter", "model.backbone_width=64"]
LARGE += ["model.anchors.offset=middle", "model.detections.vote=true", *SMALL_GRAPH]
LARGE += ["model.gfl.zooms=[1,1.5]", "model.gfl.mirror=true"]


def environment(interface="lo"):
    variables = {
        "PATH": f"{Path(PYTHON).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT),
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    }
    for layer in ("btl", "oob") if interface else ():
        variables[f"OMPI_MCA_{layer}_tcp_if_include"] = interface
    return os.environ | variables


def run(command, status=0, seconds=900, **options):
    """Returns everything printed. `status=None` stands for any failure."""
    with subprocess.Popen(
        [str(word) for word in command],
        env=environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        **options,
    ) as process:
        try:
            output = process.communicate(timeout=seconds)[0]
        except BaseException:
            os.killpg(process.pid, signal.SIGTERM)
            raise
    assert process.returncode != 0 if status is None else process.returncode == status, output
    return output


def gloo(ranks):
    return ["horovodrun", "--gloo", "--network-interface", "lo", "-np", ranks]


def mpirun(ranks):
    """Skips the test where there is no Open MPI, except in CI."""
    if not has_open_mpi():
        assert not os.environ.get("CI"), "CI must test Horovod with Open MPI"
        pytest.skip("Open MPI is absent, or Horovod was built without it")
    return ["mpirun", "--oversubscribe", "--bind-to", "none", "-np", ranks]


def horovodrun(ranks):
    """Over MPI where horovodrun can start it."""
    if has_open_mpi() and find_mpi().starts_under_horovodrun:
        return ["horovodrun", "--mpi", "-np", ranks]
    return gloo(ranks)


def launcher(ranks):
    """The quickest to start: horovodrun first imports TensorFlow itself, twice."""
    return mpirun(ranks) if has_open_mpi() else gloo(ranks)


@cache
def has_open_mpi():
    mpi = shutil.which("mpirun") and find_mpi()
    return bool(
        mpi and "Open" in mpi.version and importlib.import_module("horovod.tensorflow").mpi_built()
    )


def tiny_config(*overrides):
    settings = read_settings(TINY) | parse_overrides(overrides)
    config = make_config({"train.xla": False, "train.precision": "float32"} | settings)
    return replace(config, model=resolve_model(config.model))


def tiny_request(data, output, *overrides):
    return make_request(TINY, str(data), None, str(output), overrides)


def train_arguments(data, output, *overrides):
    return ["--config", TINY, "--data", str(data), "--output", str(output), *overrides]


def records(run_folder, kind="train"):
    lines = map(json.loads, (run_folder / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if line["kind"] == kind]


def weights(run_folder, step):
    return load_file(run_folder / "checkpoints" / f"step-{step:08d}" / "weights.safetensors")
