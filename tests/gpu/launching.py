import json
import os
import shutil

import pytest

from tests.gpu import stand_in
from tests.launching import PYTHON, ROOT, run


def on_gpus(count=1, **changes):
    """The start of a command that finds so many GPUs."""
    if not shutil.which("gcc"):
        assert not os.environ.get("CI"), "CI must test the GPU path"
        pytest.skip("the stand-in for CUDA needs gcc")
    variables = stand_in.variables(count) | changes
    variables["PYTHONPATH"] += f"{os.pathsep}{ROOT}"
    return ["env", *(f"{name}={value}" for name, value in variables.items())]


def run_jobs(start, jobs):
    return run([*start, PYTHON, "-m", "tests.gpu.jobs", json.dumps(jobs)])
