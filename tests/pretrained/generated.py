"""Weights, pictures and predictions that the tests and `make_references` both generate alike."""

import json
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

FOLDER = Path(__file__).with_name("references")
# At 416 px, the outermost cells at stride 8 lie in the border that D-FINE leaves out.
DFINE_PICTURES = {"square": (416, 416), "oblong": (256, 352)}
TORCHVISION_PICTURES = {"square": (192, 192), "oblong": (160, 288)}
REGIONS = [[10.5, 20, 90, 70.25], [0, 0, 190, 160], [100, 3, 101.5, 60], [30, 40, 170, 150]]
QUERIES, CLASSES, LAYERS, BINS, PAIRS = 12, 5, 3, 33, 10
# How many objects each image has.
BATCHES = {"one": [3], "alike": [4, 4], "unlike": [5, 0, 2]}


def picture(height, width):
    y, x, channel = np.mgrid[:height, :width, :3]
    return (127 + 127 * np.sin(x * y / 900 + x / 7 + channel * 2)).astype(np.uint8)


def tensor(name, shape):
    """The value of their tensor of that name. No norm is an identity."""
    noise = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, np.float32)
    kind = name.rpartition(".")[2]
    if len(shape) > 1:
        gain = 0.1 if "bbox_pred" in name or "bbox_reg" in name else 1
        gain = 1.4 if "convolution" in name else gain
        return noise * np.float32(gain / np.sqrt(np.prod(shape[1:])))
    return np.asarray(np.float32(kind in ("weight", "scale", "running_var")) + noise / 10)


def tensors(layout):
    fixed = {"model.decoder.up": [0.5], "model.decoder.reg_scale": [layout.get("spread", 4)]}
    return {
        name: np.array(fixed[name], np.float32) if name in fixed else tensor(name, shape)
        for name, shape in layout["shapes"].items()
    }


def read_reference(model):
    """What the original gave, and under "layout" the names and shapes that it was saved with."""
    stored = dict(np.load(FOLDER / f"{model}.npz"))
    return stored | {"layout": json.loads(stored["layout"].tobytes())}


def write_model(model, folder):
    """Writes a model as its library saved it. Returns what to name."""
    layout = read_reference(model)["layout"]
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors(layout), folder / "model.safetensors")
    if "config" not in layout:
        return folder / "model.safetensors"
    (folder / "config.json").write_text(json.dumps(layout["config"]))
    return folder


def predictions(counts, queries, seed):
    """Ground truth for so many objects, and every output's answers near it."""
    random = np.random.default_rng(seed)
    shape, outputs = (len(counts), queries), LAYERS + 2

    def boxes(*shape):
        low, high = [0.3, 0.3, 0.1, 0.1], [0.7, 0.7, 0.5, 0.5]
        return random.uniform(low, high, (*shape, 4))

    made = {
        "truth": boxes(len(counts), 6),
        "labels": random.integers(0, CLASSES, (len(counts), 6)),
        "logits": random.normal(-1, 1.5, (outputs, *shape, CLASSES)),
        "boxes": boxes(*shape) + random.uniform(-0.08, 0.08, (outputs, *shape, 4)),
        "edges": random.normal(0, 2, (LAYERS, *shape, 4, BINS)),
    }
    return {
        name: x.astype(np.int32 if name == "labels" else np.float32) for name, x in made.items()
    }
