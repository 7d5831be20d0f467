import math
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hvd_detect.cli.entry import request_for
from hvd_detect.cli.old_jobs.conversion import convert_pipeline
from hvd_detect.config.loading import make_config, parse_overrides, read_settings
from hvd_detect.errors import InputError
from hvd_detect.models.registry import ghost_group_size
from hvd_detect.runs.checkpoints import Progress
from hvd_detect.training.schedule import learning_rate
from tests.od_api.pipelines import SSD, config_of, job_of, pipeline_text, saved

CLEAN = pipeline_text()
AS_SAVED = {
    "BOM and CRLF": b"\xef\xbb\xbf" + CLEAN.replace("\n", "\r\n").encode(),
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "curly quotes": re.sub(r'"([^"\n]*)"', "\u201c\\1\u201d", CLEAN),
    "no-break spaces": CLEAN.replace("  ", "\u00a0 "),
    "backslashes": CLEAN.replace("data/", "data\\"),
    "doubled backslashes": CLEAN.replace("data/", "data\\\\"),
    "colons and commas": CLEAN.replace(" {", ": {").replace("48", "48,").replace('"', "'"),
    "a repeated key": CLEAN.replace("[1.0, 2.0]", "1.0 aspect_ratios: 2.0"),
    "a value given twice": CLEAN.replace("batch_size: 4", "batch_size: 64 batch_size: 4"),
    "saved by TensorFlow": CLEAN.replace("decay: 0.9", "decay: 0.8999999761581421"),
}


@pytest.mark.parametrize("text", AS_SAVED.values(), ids=AS_SAVED)
def test_a_file_as_people_save_it_gives_the_clean_files_config(tmp_path, text):
    assert config_of(saved(tmp_path, text)) == config_of(saved(tmp_path, CLEAN, "clean.config"))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("batch_size", "batchsize", r'line 21: "batchsize" is not a field .* "batch_size"'),
        ("num_classes: 2", "num_classes: two", "line 3: .*two"),
        ("ssd_mobilenet_v1", "ssd_mobilenet_v2_mnasfpn", "MnasFPN.*fpnlite"),
        ("ssd_mobilenet_v1", "ssd_pnasnet", "ssd_pnasnet.*The nearest is"),
        ("model { ssd", "model { experimental_model", "an experimental model"),
        ("weighted_sigmoid {}", "bootstrapped_sigmoid {}", "holds bootstrapped_sigmoid"),
        ("unmatched_threshold", "ignore_thresholds: true unmatched_threshold", "ignore_thresholds"),
        ("total_steps: 6", "total_steps: 1", "the warm-up lasts until step 2"),
        ("height: 48", "height: 4", "data.short_side must be at least 32"),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_its_place(tmp_path, old, new, message):
    with pytest.raises(InputError, match=rf"pipeline\.config.*{message}"):
        config_of(saved(tmp_path, CLEAN.replace(old, new)))


@given(st.integers(0, len(CLEAN)), st.integers(0, 9), st.text('{}":#\\-.09e \n[]', max_size=3))
def test_a_damaged_file_is_translated_or_explained(tmp_path_factory, start, length, filler):
    text = CLEAN[:start] + filler + CLEAN[start + length :]
    try:
        assert config_of(saved(tmp_path_factory.getbasetemp(), text)).model.type == "ssd"
    except InputError as error:
        assert len(str(error)) > 20


def test_each_field_gets_one_verdict(tmp_path):
    more = "sync_replicas: true bias_grad_multiplier: 2 gradient_clipping_by_norm: 10"
    lines = job_of(saved(tmp_path, pipeline_text(more=more))).report.lines
    verdicts = {line.field.rpartition(".")[2]: line.verdict for line in lines}
    assert len({line.field for line in lines}) == len(lines)
    assert set(re.findall(r"(\w+): ", pipeline_text(more=more))) <= verdicts.keys()
    assert verdicts["sync_replicas"] == "without effect"
    assert (
        verdicts["bias_grad_multiplier"] == verdicts["gradient_clipping_by_norm"] == "approximated"
    )
    assert verdicts["iou_similarity"] == verdicts["unmatched_threshold"] == "honoured"
    assert all(line.reason for line in lines if line.verdict != "honoured")


def test_a_default_that_is_approximated_and_a_section_that_is_not_read_are_reported(tmp_path):
    unread = "loss { random_example_sampler { positive_sample_fraction: 0.01 }"
    text = CLEAN.replace("use_dropout: false", "").replace(" loss {", f" {unread}")
    lines = {x.field.rpartition(".")[2]: x for x in job_of(saved(tmp_path, text)).report.lines}
    assert lines["use_dropout"][1:3] == ("true (the default)", "approximated")
    assert lines["positive_sample_fraction"].verdict == "approximated"


def cosine(step):
    if step < 10:
        return 0.001 + 0.003 * step / 10
    return 0.004 * (1 + math.cos(math.pi * min(max(step - 15, 0) / 25, 1))) / 2


SCHEDULES = {
    """cosine_decay_learning_rate { learning_rate_base: .004 total_steps: 40
    warmup_learning_rate: .001 warmup_steps: 10 hold_base_rate_steps: 5 }""": cosine,
    """exponential_decay_learning_rate { initial_learning_rate: .004 decay_steps: 7 decay_factor: .5
    burnin_learning_rate: .001 burnin_steps: 5 min_learning_rate: .0002 }""": (
        lambda step: 0.001 if step < 5 else max(0.004 * 0.5 ** ((step - 5) // 7), 0.0002)
    ),
    """manual_step_learning_rate { initial_learning_rate: .003
    schedule { step: 20 learning_rate: .002 } schedule { step: 30 learning_rate: .0001 } }""": (
        lambda step: 0.003 if step < 20 else 0.002 if step < 30 else 0.0001
    ),
    """manual_step_learning_rate { initial_learning_rate: .001 warmup: true
    schedule { step: 20 learning_rate: .002 } schedule { step: 30 learning_rate: .0001 } }""": (
        lambda step: 0.001 + step / 20_000 if step < 20 else 0.002 if step < 30 else 0.0001
    ),
    "constant_learning_rate { learning_rate: .003 }": lambda _: 0.003,
}


@pytest.mark.parametrize("schedule", SCHEDULES, ids=lambda text: text.split()[0])
def test_each_schedule_gives_the_object_detection_apis_rates(tmp_path, schedule):
    config = config_of(saved(tmp_path, pipeline_text(steps=50, schedule=schedule))).optimizer
    rates = [learning_rate(config, 4, Progress(step, 4 * step), 50) for step in range(50)]
    assert rates == pytest.approx(list(map(SCHEDULES[schedule], range(50))), abs=1e-9)


def test_a_batch_below_the_ranks_is_raised_and_sees_the_same_images_at_a_scaled_rate(tmp_path):
    schedule = next(iter(SCHEDULES))
    path = saved(tmp_path, pipeline_text(batch=1, steps=40, schedule=schedule))
    config = config_of(path, ranks=2)
    assert (config.train.batch_per_rank, config.train.steps) == (1, 20)
    rates = [learning_rate(config.optimizer, 2, Progress(n, 2 * n), 20) for n in range(20)]
    assert rates == pytest.approx([2 * cosine(2 * step) for step in range(20)])
    stored = make_config({"train.global_batch": 2}, config)
    assert config_of(path, ranks=1, resumed=stored) == config == config_of(path, None, 4, stored)


@given(st.integers(1, 600), st.integers(2, 4))
def test_where_the_batch_covers_the_ranks_they_change_nothing(tmp_path_factory, batch, ranks):
    path = saved(tmp_path_factory.getbasetemp(), pipeline_text(batch=max(batch, ranks)))
    config = config_of(path)
    assert config == config_of(path, ranks=ranks)
    groups, spare = divmod(config.train.global_batch, ghost_group_size(config.model))
    assert groups >= ranks and not spare


def test_batch_per_rank_opts_in_to_scaling(tmp_path):
    path = saved(tmp_path, pipeline_text(batch=8, steps=1000))
    config = config_of(path, parse_overrides(["train.batch_per_rank=8"]), ranks=4)
    assert (config.train.steps, config.optimizer.reference_batch) == (250, 8)
    assert (config.train.global_batch, config.model.ghost_size) == (None, 8)


@pytest.mark.parametrize(
    ("old", "new", "warning"),
    [
        ("learning_rate_base: .002", "learning_rate_base: .08", "near 133, not 4"),
        ("num_classes: 2", "num_classes: 90", "num_classes is 90, but .* go up to 2"),
        ("train.record-?????-of-00001", "train.record-00000-of-00100", "reads 1 of 100 shards"),
        ("num_steps: 6", "num_steps: 60", "the rate is 0 from total_steps=6"),
        ("total_steps: 6", "total_steps: 60", "ends at step 6, but the rate decays until"),
        ("/val.record", "/train.record", "both trained on and scored"),
    ],
)
def test_the_usual_slips_are_warned_of(tmp_path, old, new, warning):
    saved(tmp_path, "item { id: 1 name: 'a' } item { id: 2 name: 'b' }", "label_map.pbtxt")
    text = pipeline_text(tmp_path, more="fine_tune_checkpoint: 'ckpt-0'")
    assert job_of(saved(tmp_path, text)).report.warnings == []
    (found,) = job_of(saved(tmp_path, text.replace(old, new))).report.warnings
    assert re.search(warning, found)


@pytest.mark.parametrize("folder", ["PATH_TO_BE_CONFIGURED", "C:\\tf\\new", "gs://${BUCKET}"])
def test_unfinished_paths_stop_a_training_but_not_a_conversion(tmp_path, folder):
    path = saved(tmp_path, pipeline_text(folder))
    with pytest.raises(InputError, match=r"(?s)train_input_reader.*input_path.*eval_input_reader"):
        request_for(str(path), None, None, str(tmp_path / "run"), [])
    assert request_for(str(path), "shapes", None, None, []).settings["data.path"] == "shapes"
    convert_pipeline(path, tmp_path / "out")
    assert make_config(read_settings(str(tmp_path / "out" / "config.yaml"))) == config_of(path)
    assert "Honoured:" in (tmp_path / "out" / "report.txt").read_text()
    with pytest.raises(InputError, match="is left untouched"):
        convert_pipeline(path, tmp_path / "out")


def test_a_focal_loss_without_alpha_weighs_both_sides_as_one(tmp_path):
    model = SSD.replace("weighted_sigmoid {}", "weighted_sigmoid_focal {}")
    ssd = config_of(saved(tmp_path, pipeline_text(model=model))).model.ssd
    assert ssd.class_weight * ssd.focal_alpha == ssd.class_weight * (1 - ssd.focal_alpha) == 1
