"""ONNX, by tf2onnx, with the SavedModel's input and outputs.

tf2onnx loses the shapes within a branch, so each canvas is converted alone, and joined here.
"""

import hashlib
from functools import partial
from pathlib import Path

import onnx
import onnxruntime
import tensorflow as tf
from onnx import helper

from hvd_detect.data.loading.canvas import serving_canvases
from hvd_detect.models.model import Model
from hvd_detect.runs.checkpoints import State
from hvd_detect.serving.formats.onnx_conversion import converted
from hvd_detect.serving.metadata import Metadata, as_texts, from_texts
from hvd_detect.serving.signature import (
    FITTED,
    IMAGE_INPUT,
    Outputs,
    Runner,
    fitted,
    holds,
    outputs_on,
)


def write(model: Model, state: State, path: Path) -> None:
    canvases = serving_canvases(state.config.data, state.canvas)

    def prepare(input_tensor: tf.Tensor) -> Outputs:
        image = fitted(input_tensor, state.config.data)
        return {"fitted": image} | {f"holds{n}": holds(x, image) for n, x in enumerate(canvases)}

    whole = converted(prepare, IMAGE_INPUT)
    branches = [converted(partial(outputs_on, model, state, x), FITTED).graph for x in canvases]
    results = list(branches[0].output)
    branches = [_as_branch(x, f"canvas{n}/", whole.graph) for n, x in enumerate(branches)]
    choice = branches.pop()
    for number, branch in reversed(list(enumerate(branches))):
        names = [f"choice{number}/{each.name}" for each in results]
        node = helper.make_node(
            "If", [f"holds{number}"], names, then_branch=branch, else_branch=choice
        )
        outputs = [helper.make_value_info(x, y.type) for x, y in zip(names, results, strict=True)]
        choice = helper.make_graph([node], f"choice{number}", [], outputs)
    whole.graph.node.extend(choice.node)
    for source, result in zip(choice.output, results, strict=True):
        whole.graph.node.append(helper.make_node("Identity", [source.name], [result.name]))
    del whole.graph.output[:]
    whole.graph.output.extend(results)
    onnx.save(whole, path)


def add_metadata(path: Path, metadata: Metadata) -> None:
    helper.set_model_props(whole := onnx.load(path), as_texts(metadata))
    onnx.save(whole, path)


def read_metadata(path: Path) -> Metadata:
    entries = onnx.load(path, load_external_data=False).metadata_props
    return from_texts({each.key: each.value for each in entries})


def open_runner(path: Path, _: State) -> Runner:
    run = in_onnx_runtime(path)
    return lambda pixels: run(pixels[None])


def in_onnx_runtime(path: Path) -> Runner:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = tf.config.threading.get_intra_op_parallelism_threads()
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda x: dict(zip(names, session.run(names, {IMAGE_INPUT.name: x}), strict=True))


def _as_branch(graph: onnx.GraphProto, prefix: str, outer: onnx.GraphProto) -> onnx.GraphProto:
    """The graph as a branch of `outer`, where its weights move for all branches to share."""
    branch = onnx.compose.add_prefix_graph(graph, prefix)
    sources, known = {branch.input[0].name: FITTED.name}, {x.name for x in outer.initializer}
    for tensor in branch.initializer:
        old_name, tensor.name = tensor.name, ""
        sources[old_name] = tensor.name = hashlib.sha256(tensor.SerializeToString()).hexdigest()[
            :24
        ]
        if tensor.name not in known:
            known.add(tensor.name)
            outer.initializer.append(tensor)
    _rename_inputs(branch, sources)
    return helper.make_graph(branch.node, prefix, [], branch.output)


def _rename_inputs(graph: onnx.GraphProto, names: dict[str, str]) -> None:
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _rename_inputs(attribute.g, names)
