import pytest

from hvd_detect.cli.entry import request_for
from hvd_detect.cli.old_jobs.exporter import export_arguments
from hvd_detect.cli.old_jobs.training import evaluation_arguments
from hvd_detect.config.loading import make_config
from hvd_detect.errors import InputError
from hvd_detect.od_api.flags import TRAINING, check_launch, split_flags
from hvd_detect.train import read_arguments
from tests.od_api.pipelines import SSD, pipeline_text, saved


def test_flags_are_read_as_absl_reads_them():
    words = "--alsologtostderr a.b=1 --nouse_tpu --run_once False --num_clones 2 -model_dir=x y"
    assert split_flags(words.split(), TRAINING) == (
        {"alsologtostderr": True, "use_tpu": False, "run_once": False}
        | {"num_clones": 2, "model_dir": "x"},
        ["a.b=1", "y"],
    )


def test_a_flagfile_gives_its_flags_in_its_place(tmp_path):
    text = "# the job\n--batch_size=8\n--optimizer=sgd\ntrain.steps=3\n"
    words = ["--optimizer=adam", f"--flagfile={saved(tmp_path, text, 'flags')}", "--batch_size=4"]
    assert split_flags(words, TRAINING) == (
        {"optimizer": "sgd", "batch_size": 4},
        ["train.steps=3"],
    )


def test_the_report_lists_flags_in_the_commands_order():
    flags, _ = split_flags(["--optimizer=sgd", "--num_clones=2", "--batch_size=4"], TRAINING)
    assert list(flags) == ["optimizer", "num_clones", "batch_size"]


@pytest.mark.parametrize(
    ("line", "ranks", "expected"),
    [
        ("--num_clones=4 --ps_tasks=1", 1, "-np 4 python -m hvd_detect.train --num_clones=4"),
        ("--num_clones=4", 2, "-np 4 python -m hvd_detect.train --num_clones=4"),
        (
            "--num_clones=4 --worker_replicas=2 --task=1",
            8,
            "-np 8 -H host1:4,host2:4 python -m hvd_detect.train --num_clones=4 "
            "--worker_replicas=2",
        ),
    ],
)
def test_flags_that_disagree_with_the_launch_get_a_line_that_works(line, ranks, expected):
    words = [*line.split(), "--train_dir=my run"]
    with pytest.raises(InputError) as refusal:
        check_launch(split_flags(words, TRAINING)[0], words, ranks)
    assert str(refusal.value).splitlines()[-1] == f"horovodrun {expected} '--train_dir=my run'"
    advised = expected.split()
    check_launch(split_flags(advised, TRAINING)[0], advised, int(advised[1]))


def test_legacy_train_takes_its_config_in_three_files(tmp_path):
    whole = pipeline_text()
    sections = {
        "model": SSD.strip().removeprefix("model {").removesuffix("}"),
        "train": whole.split("train_config {")[1].split("}\ntrain_input_reader")[0],
        "input": whole.split("train_input_reader {")[1].split("}\neval_input_reader")[0],
    }
    words = [f"--{x}_config_path={saved(tmp_path, text, x)}" for x, text in sections.items()]
    found = request_for(**read_arguments([*words, "--train_dir=out", "--logtostderr"]))
    expected = request_for(str(saved(tmp_path, whole)), None, None, "out", ["data.val=none"])
    assert make_config(found.settings) == make_config(expected.settings)
    assert found.output == expected.output


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--num_train_steps=5", "goes with --pipeline_config_path"),
        ("--pipeline_config_path=p --batch_size=4", "is TF-slim's"),
        ("--pipeline_config_path=p --model_dir=a --output=b", "name the run's folder once"),
        ("--pipeline_config_path=p --model_dir=gs://a/b", "must be on a disk"),
        ("--data=x --model_name=inception_v2 model.weights=auto", "has no ImageNet weights"),
        ("--num_clones=two", "must be a whole number"),
        ("--run_once=maybe", "must be true or false"),
        ("--norun_once=true", "--norun_once=true does not take an argument"),
        ("--model_dir --run_once", "--model_dir has no value. Is a shell variable unset"),
        ("--run_once --model_dir", "--model_dir. Is a shell variable unset"),
        ("--flagfile=nowhere", "nowhere.*Check the path after --flagfile"),
        ("--dataset_dir=. --model_name=inception_v4", 'Did you mean "inception_v3"'),
        ("--dataset_dir=. --optimizer=ftrl", "It has: rmsprop, adam"),
        ("--dataset_dir=. --dataset_name=flowers", r"has no flowers_train_\*"),
    ],
)
def test_a_wrong_flag_is_named(line, message):
    with pytest.raises(InputError, match=message):
        request_for(**read_arguments(line.split()))


def test_slims_batch_is_per_clone_and_its_rate_is_that_of_the_clones_it_names(tmp_path):
    (tmp_path / "cifar10_train.tfrecord").touch()
    line = f"--dataset_dir={tmp_path} --dataset_name=cifar10 --batch_size=16 --num_clones=2"
    config = make_config(request_for(**read_arguments(line.split())).settings)
    assert (config.train.batch_per_rank, config.optimizer.reference_batch) == (16, 32)
    assert (config.optimizer.type, config.optimizer.rmsprop_epsilon) == ("rmsprop", 1)


def test_checkpoint_dir_scores_instead_of_training(tmp_path):
    flags = {"pipeline_config_path": str(saved(tmp_path, pipeline_text())), "checkpoint_dir": "run"}
    data = "--data=data/val.record-?????-of-00001"
    assert evaluation_arguments(flags, None, []) == ["run", "--watch", "--patience=3600", data]
    flags["run_once"] = True
    assert evaluation_arguments(flags, "mine", ["a=1"]) == ["run", "--data=mine", "a=1"]
    on_training = evaluation_arguments(flags | {"eval_training_data": True}, None, [])
    assert on_training == ["run", data.replace("val", "train")]


def test_the_exporters_flags_name_a_saved_model(tmp_path):
    line = "--trained_checkpoint_dir run --output_directory out"
    expected = ["run", "--format=saved_model", "--output=out/saved_model"]
    assert export_arguments(line.split()) == expected
    encoded = [*line.split(), "--input_type=encoded_image_string_tensor"]
    assert export_arguments(encoded) == [*expected, "--encoded-input"]
    edit = "post_processing { batch_non_max_suppression { score_threshold: 0.3 }"
    edited = saved(tmp_path, pipeline_text().replace("post_processing {", edit))
    words = export_arguments([*line.split(), f"--pipeline_config_path={edited}"])
    assert "model.detections.min_score=0.3" in words
    with pytest.raises(InputError, match="tf_example is not one"):
        export_arguments([*line.split(), "--input_type=tf_example"])
