"""The latency check's reference: a frozen copy of forgedeploy's CPU graph, run directly in OpenVINO.

It uses the same kernels as the engine, so their latency ratio is close to 1 on any CPU. It shares no code with the
engine, so a regression in the graph rewrites, the export or the backend changes that ratio.
"""

import lzma
from collections.abc import Callable

import numpy as np
import onnx
from onnx import helper, numpy_helper

from forgedeploy import hardware
from forgedeploy.utils.telemetry import import_openvino

_MAX_RETAINED_SIZE = 16
_WEIGHT_RANGE = 0.04


def freeze_graph(serialized_model: bytes) -> bytes:
    """Return the ONNX `serialized_model`, compressed and without the values of its weights.

    Integer, small and uniform tensors are retained, because their values decide which fusions OpenVINO applies.
    """
    model = onnx.load_from_string(serialized_model)
    for tensor in model.graph.initializer:
        array = numpy_helper.to_array(tensor)
        if array.dtype.kind == "f" and array.size > _MAX_RETAINED_SIZE and array.min() != array.max():
            tensor.ClearField("raw_data")
    return lzma.compress(model.SerializeToString())


def restore_graph(frozen_graph: bytes) -> bytes:
    """Return the serialized ONNX model of `frozen_graph`, with random values for the weights that it omits."""
    model, generator = onnx.load_from_string(lzma.decompress(frozen_graph)), np.random.default_rng(0)
    for tensor in model.graph.initializer:
        if not tensor.HasField("raw_data"):
            values = _WEIGHT_RANGE * (generator.random(tuple(tensor.dims), np.float32) - 0.5)
            tensor.raw_data = values.astype(helper.tensor_dtype_to_np_dtype(tensor.data_type)).tobytes()
    return bytes(model.SerializeToString())


def create_reference_engine(frozen_graph: bytes) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function that runs `frozen_graph` on one or two inputs: one on all cores, or two on a stream each."""
    ov = import_openvino()
    core = ov.Core()
    full_model = core.read_model(restore_graph(frozen_graph))
    model = ov.Model(full_model.get_results()[:1], full_model.get_parameters())
    config = {"INFERENCE_PRECISION_HINT": "bf16" if hardware.has_cpu_bf16() else "f32", "ENABLE_CPU_PINNING": False}
    blob = core.compile_model(model, "CPU", config | {"PERFORMANCE_HINT": "LATENCY"}).export_model()
    latency_model, throughput_model = (
        core.import_model(blob, "CPU", config | {"PERFORMANCE_HINT": hint}) for hint in ("LATENCY", "THROUGHPUT")
    )
    latency_request = latency_model.create_infer_request()
    stream_requests = [throughput_model.create_infer_request() for _ in range(2)]

    def infer(inputs: np.ndarray) -> np.ndarray:
        if len(inputs) == 1:
            return np.asarray(latency_request.infer(inputs)[0])
        for request, image in zip(stream_requests, inputs, strict=True):
            request.start_async(image[None])
        for request in stream_requests:
            request.wait()
        return np.concatenate([request.get_output_tensor().data for request in stream_requests])

    return infer
