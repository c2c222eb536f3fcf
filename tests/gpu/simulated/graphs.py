"""ONNX graph execution for the simulated TensorRT. ONNX Runtime runs every node that no plugin implements."""

import functools
import itertools

import numpy as np
import onnx
from onnx import helper, numpy_helper

from forgedeploy.utils.telemetry import import_onnxruntime

_Session = import_onnxruntime().InferenceSession


def create_session(content):
    """Return a single-threaded CPU session for the serialized ONNX model `content`."""
    options = import_onnxruntime().SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return _Session(content, options, ["CPUExecutionProvider"], disabled_optimizers=["MatMulAddFusion"])


@functools.lru_cache(maxsize=4)
def create_inference_function(content):
    """Return a function from a uint8 input batch to probability maps for the serialized ONNX model `content`.

    The function caches its output for each input image, which shortens the long tests.
    """
    run, shape = (
        create_session(content).run,
        [dim.dim_value for dim in onnx.load_from_string(content).graph.input[0].type.tensor_type.shape.dim],
    )
    infer_image = functools.lru_cache(256)(
        lambda image_bytes: run(None, {"images": np.frombuffer(image_bytes, np.uint8).reshape(1, *shape[1:])})[0]
    )
    return lambda inputs: np.concatenate([infer_image(image.tobytes()) for image in inputs])


class PartitionedGraph:
    """A graph at a fixed batch size, split into `steps`: each is a plugin node or a function that runs a subgraph."""

    def __init__(self, content, batch_size):
        self._model = model = onnx.load_from_string(content)
        model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = batch_size
        graph = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph
        self.constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
        self._value_infos = {info.name: info for info in (*graph.input, *graph.value_info, *graph.output)}
        self.steps = []
        for is_custom, group in itertools.groupby(graph.node, lambda node: bool(node.domain)):
            nodes = list(group)
            self.steps += nodes if is_custom else [self._create_subgraph_step(nodes, graph)]

    def allocate_tensor(self, name):
        """Return an uninitialized array with the shape and dtype of the tensor `name`."""
        tensor = self._value_infos[name].type.tensor_type
        return np.empty([dim.dim_value for dim in tensor.shape.dim], helper.tensor_dtype_to_np_dtype(tensor.elem_type))

    def _create_subgraph_step(self, nodes, graph):
        produced = {name for node in nodes for name in node.output}
        consumed = {name for node in nodes for name in node.input if name} - produced
        consumed_elsewhere = {name for node in graph.node if node.output[0] not in produced for name in node.input} | {
            "probability"
        }
        inputs, outputs = sorted(consumed - self.constants.keys()), sorted(produced & consumed_elsewhere)
        value_infos = ([self._value_infos[name] for name in names] for names in (inputs, outputs))
        subgraph = helper.make_graph(
            nodes, "subgraph", *value_infos, [tensor for tensor in graph.initializer if tensor.name in consumed]
        )
        model = helper.make_model(
            subgraph, opset_imports=self._model.opset_import[:1], ir_version=self._model.ir_version
        )
        return functools.partial(_run_subgraph, create_session(model.SerializeToString()), inputs, outputs)


def _run_subgraph(session, inputs, outputs, values):
    for name, value in zip(outputs, session.run(outputs, {name: values[name] for name in inputs}), strict=True):
        values[name][...] = value
