"""An exported file, and the files that lie beside it."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from hvd_detect.config.loading import Settings, make_config
from hvd_detect.errors import InputError
from hvd_detect.inference.predictor import Predictor
from hvd_detect.runs.checkpoints import State, read_state_file
from hvd_detect.serving.metadata import Metadata, state_of, static_of
from hvd_detect.serving.signature import SignaturePredictor
from hvd_detect.system.quiet_tensorflow import held_stderr

SUFFIXES = {"litert": ".tflite", "onnx": ".onnx"}
# What happens around the graph.
_ADJUSTABLE = "scoring.", "data.tile", "model.detections.across_classes"


class Exported(NamedTuple):
    format: str
    path: Path

    @staticmethod
    def at(path: Path) -> "Exported | None":
        if (path / "saved_model.pb").exists():
            return Exported("saved_model", path)
        formats = (name for name, suffix in SUFFIXES.items() if suffix == path.suffix.lower())
        return next((Exported(name, path) for name in formats if path.is_file()), None)

    @property
    def labels(self) -> Path:
        return self._beside("labels.txt" if self.format == "litert" else "label_map.pbtxt")

    @property
    def description(self) -> Path:
        """The checkpoint's state.json without its paths, which says how to read data to score."""
        return self._beside("state.json")

    @property
    def module(self) -> ModuleType:
        return _import(self.format)

    @property
    def static_module(self) -> ModuleType:
        return _import("static_onnx")

    @property
    def metadata(self) -> Metadata:
        """Empty in the export of an earlier release."""
        with self._loading():
            return self.module.read_metadata(self.path)

    @property
    def threshold(self) -> float | None:
        return self.metadata.get("threshold")

    def refuse_adjustments(self, overrides: Settings, best: bool) -> None:
        fixed = (
            ["--best"] if best else [key for key in overrides if not key.startswith(_ADJUSTABLE)]
        )
        if fixed:
            raise InputError(
                f"{self.path} is exported, so {fixed[0]} does not apply. Give that to export."
            )

    def read_state(self, overrides: Settings | None = None) -> State:
        if self.description.exists():
            state = read_state_file(self.description)
        elif "hvd_detect" in (metadata := self.metadata):
            with self._loading():
                state = state_of(metadata)
        else:
            raise InputError(
                f"{self.description} is missing. It names the classes of {self.path}: copy it "
                "along, or export again."
            )
        return replace(state, config=make_config(overrides or {}, state.config))

    def open(self, state: State) -> Predictor:
        with self._loading(), held_stderr():
            if static := static_of(self.metadata):
                runner = self.module.in_onnx_runtime(self.path)
                return self.static_module.StaticPredictor(runner, state, static)
            return SignaturePredictor(self.module.open_runner(self.path, state), state)

    @contextmanager
    def _loading(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # each runtime has errors of its own
            cause = str(error).strip().partition("\n")[0]
            raise InputError(f"{self.path} does not load: {cause}\nExport it again.") from error

    def _beside(self, name: str) -> Path:
        if self.format == "saved_model":
            return self.path / "assets.extra" / name if name == "state.json" else self.path / name
        return self.path.with_name(f"{self.path.name}.{name}")


def _import(name: str) -> ModuleType:
    try:
        return importlib.import_module(f"hvd_detect.serving.formats.{name}")
    except ModuleNotFoundError as error:
        raise InputError(
            f"this format needs {error.name}. Run: pip install 'hvd_detect[export]'"
        ) from error
