import pytest

from tests.launching import EVALUATE, PYTHON, run

COMMANDS = ["train", "evaluate", "predict", "export", "check_data", "convert", "benchmark"]
COMMANDS += ["doctor", "download", "build_horovod"]


@pytest.mark.parametrize("command", COMMANDS)
def test_help_loads_nothing_heavy(command):
    printed = run([PYTHON, "-X", "importtime", "-m", f"hvd_detect.{command}", "--help"])
    assert f"usage: python -m hvd_detect.{command}" in printed
    imported = {line.rpartition("|")[2].strip() for line in printed.splitlines()}
    assert "argparse" in imported and not imported & {"tensorflow", "horovod", "numpy"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give either a RUN, or --results FILE with --data FILE"),
        (["run", "model.backbone=resnet18"], "model.backbone cannot be changed after training"),
        (["--results", "r.json", "--data", "nowhere"], "nowhere does not exist"),
    ],
)
def test_a_wrong_command_line_gives_status_two(arguments, message):
    printed = run([*EVALUATE, *arguments], status=2)
    assert message in printed and "Traceback" not in printed
