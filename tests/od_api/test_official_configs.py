import csv
import re
from collections import Counter

import pytest

from hvd_detect.config.loading import make_config, read_settings
from hvd_detect.errors import InputError
from hvd_detect.models.model import build_model
from hvd_detect.od_api.field_verdicts import LEFT_OUT
from hvd_detect.od_api.pipeline_file import pipeline_type
from tests.launching import ROOT
from tests.od_api.pipelines import config_of, job_of, model_of
from tests.od_api.shared_files import OD_API, needs_od_api

pytestmark = needs_od_api
CONFIGS = sorted(OD_API.glob("pipelines/*/*.config"))
# By a word of the file's name.
LACKING = {"context": "Context R-CNN", "mnasfpn": "MnasFPN", "embedded": "embedded"}
LACKING["deepmac"] = "DeepMAC"
ALWAYS_HONOURED = r"anchor_generator|matcher|_loss\.|loss_weight|_optimizer\.|box_coder"
SAME_MATHS = r"use_matmul|anchorwise_output|normalize_coordinates"


def lacking_in(path):
    return next((name for word, name in LACKING.items() if re.search(word, path.name)), None)


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.stem)
def test_an_official_config_translates_or_is_refused_by_name(path):
    if name := lacking_in(path):
        with pytest.raises(InputError, match=f"describes .*{name}.* The nearest is"):
            job_of(path)
        return
    report = job_of(path).report
    assert model_of(path).type.endswith(("ssd", "rcnn", "rfcn", "centernet"))
    assert not [warning for warning in report.warnings if "suits a batch_size" in warning]
    for line in report.lines:
        assert line.reason != LEFT_OUT, line
        if re.search(ALWAYS_HONOURED, line.field) and not re.search(SAME_MATHS, line.field):
            assert line.verdict == "honoured", line


@pytest.mark.parametrize("number", range(8))
def test_a_shipped_efficientdet_is_the_size_of_the_official_one(number):
    def size(config):
        model, neck = config.model, config.model.pyramid
        layers = neck.channels, neck.repeats, neck.fusion, model.ssd.convolutions
        return model.backbone, model.anchors.size, config.data.size, layers

    (official,) = OD_API.glob(f"pipelines/tf2/ssd_efficientdet_d{number}_*")
    shipped = make_config(read_settings(f"efficientdet_d{number}_coco"))
    assert size(shipped) == size(config_of(official))


def test_the_manual_gives_their_count():
    counts = Counter(bool(lacking_in(path)) for path in CONFIGS)
    manual = (ROOT / "docs" / "migrating.md").read_text()
    assert f"{counts[False]} of the {len(CONFIGS)} official configs" in manual


@pytest.mark.lengthy
def test_each_that_translates_builds():
    models = (model_of(path) for path in CONFIGS if not lacking_in(path))
    for model in {repr(each): each for each in models}.values():
        assert len(build_model(model, 3).variables) > 100


def test_our_schema_has_the_published_fields_and_defaults():
    ours, compared = pipeline_type().DESCRIPTOR.file.message_types_by_name, 0
    with (OD_API / "defaults.tsv").open() as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    for row in rows:
        message = ours.get(row["message"].replace(".", ""))
        if message is None or row["default"] == "-":
            continue
        field = message.fields_by_name[row["field"]]
        default = field.default_value
        if field.enum_type:
            assert field.enum_type.values_by_number[default].name == row["default"]
        elif row["type"] in ("string", "bool"):
            assert str(default).lower() == row["default"].strip('"').lower()
        else:
            assert default == float(row["default"])
        compared += 1
    assert compared > 450
