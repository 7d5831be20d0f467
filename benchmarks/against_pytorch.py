"""hvd_detect and the PyTorch baseline in turn: the same networks, images, batch and cores.

python -m benchmarks.against_pytorch --torch VENV/bin/python --boxes BCCD --masks FACADE [PART ...]

retinanet, faster_rcnn, mask_rcnn: images per second on 2 ranks.  input: the loaders on one core.
--link 1gbit limits the loopback, in a network namespace of its own, and so needs root.
"""

import argparse
import contextlib
import io
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks.in_turn import BENCHMARK, HOROVODRUN, MPIRUN, compare, last_json, output_of
from hvd_detect.config.schema import DataConfig
from hvd_detect.data.conversion import convert

MODELS = ("retinanet", "faster_rcnn", "mask_rcnn")
BASELINE = Path(__file__).with_name("torchvision_ddp.py")
TORCH_VARIABLES = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
# We keep freed memory, which is faster, so the baseline does too.
TORCH_VARIABLES |= {
    "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1),
    "MALLOC_TOP_PAD_": str(2**27),
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_ARENA_MAX": "1",
}
# The baseline's augmentation.
FLIPS_ONLY = ["data.augment.scale=[1,1]", "data.augment.colour=0"]


def baseline_command(python: str, data: Path, model: str, ranks: int = 2) -> list[object]:
    launcher = [python, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
    return [*launcher, f"--nproc-per-node={ranks}", BASELINE, data, f"--model={model}"]


class Contest:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self._options, self._scratch = options, scratch

    def speed(self, model: str) -> None:
        steps = f"--steps={self._options.steps}"
        # horovodrun would have MPI go round the link, through shared memory.
        launcher = [*self._link(), *MPIRUN] if self._options.link else HOROVODRUN
        ours = [*launcher, *BENCHMARK, steps, *self._our_flags(model)]
        their_flags = [steps, "--float16-allreduce"] if self._options.float16_allreduce else [steps]

        def our_speed() -> float:
            timing = last_json(output_of(ours))
            print(f"  waiting for input: {timing['input_seconds'] / timing['step_seconds']:.1%}")
            return timing["images_per_second"]

        compare(
            f"{model}, images/s",
            our_speed,
            lambda: self._baseline(model, *their_flags, link=self._link())["images_per_second"],
            self._options.rounds,
        )

    def loaders(self) -> None:
        one_core = ["taskset", "--cpu-list", "0"]
        ours = [*one_core, *BENCHMARK, "--steps=1", *self._our_flags("retinanet"), *FLIPS_ONLY]
        flags = "--steps=150", "--input-only"
        compare(
            "the input alone, images/s",
            lambda: last_json(output_of(ours))["loader_images_per_second"],
            lambda: self._baseline("retinanet", *flags, pinned=one_core)["images_per_second"],
            self._options.rounds,
        )

    def _link(self) -> list[str]:
        """The start of a command whose ranks talk by TCP, over a loopback of that rate."""
        if not (rate := self._options.link):
            return []
        limit = f"tc qdisc add dev lo root tbf rate {rate} burst 512kb latency 100ms"
        script = f'ip link set lo up && {limit} && exec "$@"'
        by_tcp = ["OMPI_MCA_btl=tcp,self", "OMPI_MCA_btl_tcp_if_include=lo", "HF_HUB_OFFLINE=1"]
        return ["unshare", "--net", "sh", "-c", script, "sh", "env", *by_tcp]

    def _our_flags(self, model: str) -> list[str]:
        alike = f"train.precision={self._options.precision}", "optimizer.type=adamw"
        summed_in = "float16" if self._options.float16_allreduce else "float32"
        alike += (f"train.allreduce_precision={summed_in}",)
        return [f"--config={model}_r18_small", f"--data={self._data(model)}", *alike]

    def _baseline(
        self, model: str, *flags: str, pinned: Sequence[str] = (), link: Sequence[str] = ()
    ) -> dict:
        command = baseline_command(
            self._options.torch, self._data(model), model, 1 if pinned else 2
        )
        words = [*link, *pinned, *command, *flags]
        words += ["--bfloat16"] * (self._options.precision == "bfloat16")
        return last_json(output_of(words, **TORCH_VARIABLES))

    def _data(self, model: str) -> Path:
        """The baseline reads only COCO, so both read this copy."""
        kind = "masks" if model == "mask_rcnn" else "boxes"
        if not (folder := self._scratch / kind).exists():
            if not (source := getattr(self._options, kind)):
                sys.exit(f"{model} needs --{kind}.")
            with contextlib.redirect_stdout(io.StringIO()):
                convert(DataConfig(path=source), "coco", folder)
        return folder


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", default=[*MODELS, "input"])
    parser.add_argument("--torch", required=True, help="the Python of the baseline's venv")
    parser.add_argument("--boxes", help="a dataset with train and val splits")
    parser.add_argument("--masks", help="one with masks too")
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--link", metavar="RATE", help="as tc takes it, such as 1gbit")
    parser.add_argument("--float16-allreduce", action="store_true", help="on both sides")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=25)
    options = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as scratch:
        contest = Contest(options, Path(scratch))
        for part in options.parts:
            contest.loaders() if part == "input" else contest.speed(part)


if __name__ == "__main__":
    main()
