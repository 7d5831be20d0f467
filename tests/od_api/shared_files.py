"""The official configs and the zoo's layouts, which lie outside the project."""

import runpy

import pytest

from tests.launching import ROOT

SHARED = ROOT.parent / "shared"
OD_API = SHARED / "od-api"
needs_od_api = pytest.mark.skipif(not OD_API.is_dir(), reason=f"{OD_API} is absent")


def write_zoo_checkpoint(name, folder):
    write = runpy.run_path(str(OD_API / "zoo" / "write_checkpoint.py"))["write_checkpoint"]
    return write(OD_API / "zoo" / name / "variables.tsv", folder / "ckpt-0")
