"""Runs a traced pass in stages, so that some gradients are sent while others are being computed.

An XLA program hands over all of its results at its end, so the pass is cut where each group of
results is complete. Without XLA, it is enough to put the ops in order. No model needs to know.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from hvd_detect.system import tf_internals

# XLA needs their results as constants, so each stage has its own.
_SHAPE_OPS = ("Shape", "ShapeN", "Size", "Rank")
_DETOUR_OPS = 8
# A gather copies the windows for a product in nn/kernel_gradient.py.
_PRODUCTS = ("Conv2DBackprop", "DepthwiseConv2dNativeBackprop", "MatMul", "BatchMatMul", "Gather")


class Stage(NamedTuple):
    takes: list[tf.Tensor]  # of the traced graph
    gives: list[str]  # by their names there
    run: Callable[..., list[tf.Tensor]]


class Staged:
    """Compiles a function that returns a list of groups of tensors, with a stage for each group.

    The stages take only arguments of these shapes. They may read variables, but not change them.
    """

    def __init__(self, function: Callable[..., Sequence[Any]], *arguments: Any) -> None:
        compiled = tf.function(function, autograph=False, jit_compile=True)
        traced = compiled.get_concrete_function(*arguments)
        graph = traced.graph
        self._layout = traced.structured_outputs
        self._captured = {inner.name: outer for outer, inner in graph.captures}
        self._inputs = [x.name for x in graph.inputs if x.name not in self._captured]
        self._outputs = [x.name for x in graph.outputs]
        ends = np.cumsum([len(_tensors(group)) for group in self._layout])
        groups = [graph.outputs[start:end] for start, end in itertools.pairwise([0, *ends])]
        self._graph = graph
        self._repeatable = self._find_repeatable(graph)
        self._graph_def = graph.as_graph_def()
        self.stages = self._cut(groups)

    def __call__(self, *arguments: Any) -> Any:
        values = dict(zip(self._inputs, _tensors(arguments), strict=True))
        outputs_by_name: dict[str, tf.Tensor] = {}
        for stage in self.stages:
            with tf.control_dependencies(self._detour(list(outputs_by_name.values()))):
                results = stage.run(*(values[x.name] for x in stage.takes))
            values |= zip(stage.gives, results, strict=True)
            # The detour starts from the same op as the all-reduce, so one thread runs both.
            for name in stage.gives:
                if name in self._outputs and name not in outputs_by_name:
                    outputs_by_name[name] = tf.ensure_shape(values[name], values[name].shape)
        outputs = iter(outputs_by_name[name] for name in self._outputs)
        return tf.nest.map_structure(lambda x: x if x is None else next(outputs), self._layout)

    def _detour(self, after: list[tf.Tensor]) -> list[tf.Tensor]:
        """Adds a chain of ops after those tensors, which costs nothing and is never optimised away.

        TensorFlow runs ready ops breadth first. So the last stage's all-reduce is queued before the
        next stage, whose kernels it would otherwise wait for too.
        """
        handles = [x for x in self._captured.values() if x.dtype == tf.resource]
        if not (after and handles):
            return after
        for _ in range(_DETOUR_OPS):
            with tf.control_dependencies(after):
                after = [tf.raw_ops.VarIsInitializedOp(resource=handles[0])]
        return after

    def _find_repeatable(self, graph: tf.Graph) -> set[tf.Operation]:
        """Finds the ops that need only variables and shapes. Each stage repeats those it needs."""
        found = set()
        for op in graph.get_operations():
            if op.type in _SHAPE_OPS or all(x.op in found for x in op.inputs):
                found.add(op)
            if op.outputs and op.outputs[0].name in self._inputs:
                found.remove(op)
        return found

    def _cut(self, groups: list[list[tf.Tensor]]) -> list[Stage]:
        """Makes a stage for each group, of the ops that it needs and no earlier stage has run."""
        done = {self._graph.get_tensor_by_name(name).op for name in self._inputs}
        parts = []
        for group in groups:
            ops = _ancestors(group, done)
            # What this stage takes from the arguments and from earlier stages.
            taken = {x.name: x for op in ops for x in _needed(op) if x.op in done}
            done |= ops - self._repeatable
            parts.append((ops, taken, group))
        # The lists that a loop keeps for its gradient cannot leave an XLA program. If one would
        # have to, the whole pass becomes one stage.
        if any(x.dtype == tf.variant for _, taken, _ in parts for x in taken.values()):
            return self._cut([[x for group in groups for x in group]])
        crossing = {name: x for _, taken, _ in parts for name, x in taken.items()}
        stages = []
        for ops, taken, group in parts:
            for_later_stages = sorted(name for name, x in crossing.items() if x.op in ops)
            gives = [x.name for x in group] + for_later_stages
            takes = [taken[name] for name in sorted(taken)]
            stages.append(self._stage(ops, takes, list(dict.fromkeys(gives))))
        return stages

    def _stage(self, ops: set[tf.Operation], takes: list[tf.Tensor], gives: list[str]) -> Stage:
        """Copies these ops into an XLA function of their own, with known shapes as constants."""
        whole = self._graph_def
        part = tf.compat.v1.GraphDef(library=whole.library, versions=whole.versions)
        nodes = []
        captured = {}
        for op in (x for x in self._graph.get_operations() if x in ops):
            if op.type == "Placeholder":
                captured[op.outputs[0].name] = self._captured[op.outputs[0].name]
            else:
                nodes.append(op)
        used = {x.name for op in nodes for x in op.inputs}
        shapes: dict[str, tuple[list[int], tf.DType]] = {}
        for op in nodes:
            if _is_known_shape(op):
                for tensor, shape in zip(op.inputs, op.outputs, strict=True):
                    if shape.name in used:
                        shapes[shape.name] = (tensor.shape.as_list(), shape.dtype)
                continue
            node = part.node.add()
            node.CopyFrom(op.node_def)
            # Without its control inputs, which in a pass without side effects only save memory.
            node.input[:] = [x.name for x in op.inputs]
            tf_internals.remove_colocation(node)

        def stage(*values: tf.Tensor) -> list[tf.Tensor]:
            inputs = {x.name: value for x, value in zip(takes, values, strict=True)}
            inputs |= {name: tf.convert_to_tensor(x) for name, x in captured.items()}
            inputs |= {name: tf.constant(*shape) for name, shape in shapes.items()}
            return tf.graph_util.import_graph_def(part, inputs, gives, name="stage")

        return Stage(takes, gives, tf.function(stage, autograph=False, jit_compile=True))


def hold_back_products(groups: Sequence[Any]) -> None:
    """Makes the convolutions and matmuls of each group wait until the group before is finished."""
    done: set[tf.Operation] = set()
    held = []
    for number, group in enumerate(groups):
        ops = _ancestors(_tensors(group), done)
        done |= ops
        if not number:
            continue
        # TensorFlow runs stateful ops in the order of their making. With our control inputs that
        # could form a cycle, so none is added.
        if any(op.op_def.is_stateful and op.type != "ReadVariableOp" for op in ops):
            return
        earlier = [x.op for x in _tensors(groups[number - 1])]
        held += [(op, earlier) for op in ops if op.type.startswith(_PRODUCTS)]
    for op, earlier in held:
        tf_internals.add_control_inputs(op, earlier)


def _tensors(structure: Any) -> list[tf.Tensor]:
    return [x for x in tf.nest.flatten(structure) if x is not None]


def _is_known_shape(op: tf.Operation) -> bool:
    return op.type in ("Shape", "ShapeN") and all(x.shape.is_fully_defined() for x in op.inputs)


def _needed(op: tf.Operation) -> Sequence[tf.Tensor]:
    return () if _is_known_shape(op) else op.inputs


def _ancestors(tensors: Iterable[tf.Tensor], done: set[tf.Operation]) -> set[tf.Operation]:
    """Finds the ops that these tensors need, beyond those that are `done`."""
    found: set[tf.Operation] = set()
    waiting = [x.op for x in tensors]
    while waiting:
        op = waiting.pop()
        if op not in found and op not in done:
            found.add(op)
            waiting += [x.op for x in _needed(op)]
    return found
