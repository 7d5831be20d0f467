"""What `open_model` makes of each kind of name."""

import json
import pickle

import pytest

from hvd_detect.cli.opening import open_model
from hvd_detect.errors import InputError
from hvd_detect.runs.checkpoints import Progress, State, describe
from tests.launching import PYTHON, run, tiny_config


@pytest.fixture
def exported(tmp_path):
    """An export's description, beside a file that is never loaded."""
    state = State(
        progress=Progress(),
        config=tiny_config("model.type=retinanet", "model.detections.min_score=0.3"),
        classes=("cat", "dog"),
        label_of_id={},
        batch_per_rank=None,
        order_checksum=None,
        targets="boxes",
    )
    (tmp_path / "m.onnx.state.json").write_text(json.dumps(describe(state)))
    (tmp_path / "m.onnx").touch()
    return tmp_path / "m.onnx"


def test_an_export_takes_only_the_settings_that_act_outside_its_graph(exported, world):
    model = pickle.loads(pickle.dumps(open_model(exported)))
    assert model.for_scoring({"data.tile": 64}, world).state.config.data.tile == 64
    with pytest.raises(InputError, match=r"data\.size does not apply"):
        model.for_predicting({"data.size": 96})
    with pytest.raises(InputError, match="--best does not apply"):
        open_model(exported, best=True)


def test_an_export_warns_of_a_threshold_below_its_least_score(exported, capsys):
    open_model(exported).for_predicting({}, threshold=0.1)
    assert "no score under 0.3" in capsys.readouterr().err


def test_an_export_is_not_exported_again(exported):
    with pytest.raises(InputError, match="is exported already"):
        open_model(exported).for_exporting({})


def test_scoring_and_importing_the_api_do_not_load_tensorflow():
    modules = "hvd_detect.api, hvd_detect.evaluation.results_file, hvd_detect.evaluation.scores"
    printed = run([PYTHON, "-c", f"import sys, {modules}; print('tensorflow' in sys.modules)"])
    assert printed.split()[-1] == "False"
