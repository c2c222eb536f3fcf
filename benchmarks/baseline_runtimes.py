"""The baselines run a network with PyTorch, ONNX Runtime or OpenVINO alone, without forgedeploy's export."""

import copy
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from forgedeploy import hardware, models
from forgedeploy.models.checkpoint import Checkpoint
from forgedeploy.runtime.backends.base import BlockingBackend
from forgedeploy.utils.telemetry import import_onnxruntime, import_openvino

InferFunction = Callable[[np.ndarray], np.ndarray]


class BaselineBackend(BlockingBackend):
    """This backend wraps a baseline's inference function, so that a `Localizer` can run it."""

    precision = "baseline"

    def __init__(self, name: str, infer: InferFunction) -> None:
        self.name, self._infer = name, infer

    def _run(self, inputs: np.ndarray) -> np.ndarray:
        return self._infer(inputs)


class _EndToEndModule(torch.nn.Module):
    """This module maps uint8 images to probabilities, as a bundle does."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__()
        self.network, self.preprocessing = copy.deepcopy(checkpoint.network), checkpoint.card.preprocessing

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return models.predict(self.network, images, self.preprocessing)


def _create_torch_function(module: Callable[[torch.Tensor], torch.Tensor], use_bf16: bool) -> InferFunction:
    def infer(inputs: np.ndarray) -> np.ndarray:
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=use_bf16):
            return module(torch.from_numpy(inputs)).numpy()

    return infer


def _create_onnxruntime_function(path: Path) -> InferFunction:
    ort = import_onnxruntime()
    options = ort.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Spinning slows the next workload.
    session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda inputs: session.run(None, {"images": inputs})[0]


def _create_openvino_function(path: Path, shape: tuple[int, ...]) -> InferFunction:
    model = (core := import_openvino().Core()).read_model(path)
    model.reshape(list(shape))
    request = core.compile_model(model, "CPU").create_infer_request()
    return lambda inputs: request.infer(inputs)[0]


def export_baselines(checkpoint: Checkpoint, calibration_inputs: np.ndarray, output_directory: Path) -> dict[str, Path]:
    """Export `checkpoint` with `torch.onnx.export`, and quantize that file with ONNX Runtime's two quantizers.

    The files are written to `output_directory`, and their paths are returned by variant name.
    """
    import_onnxruntime()
    from onnxruntime import quantization

    paths = {
        name: output_directory / f"{index}.onnx" for index, name in enumerate(("", ", dynamic INT8", ", static INT8"))
    }
    fp32_path, dynamic_path, static_path = paths.values()
    options = {"input_names": ["images"], "dynamic_shapes": [{0: "batch"}], "external_data": False, "verbose": False}
    program = torch.onnx.export(
        _EndToEndModule(checkpoint).eval(), (torch.from_numpy(calibration_inputs[:2]),), **options
    )
    for node in program.model.graph:  # The quantizers' shape inference fails on the exporter's annotations.
        for value in node.outputs:
            value.shape = value.shape if value.is_graph_output() else None
    program.save(fp32_path, external_data=False)
    common_options = {"per_channel": True, "reduce_range": hardware.is_x86_without_vnni()}
    quantization.quantize_dynamic(fp32_path, dynamic_path, op_types_to_quantize=["MatMul"], **common_options)
    feed = iter([{"images": input_image[None]} for input_image in calibration_inputs])
    reader = SimpleNamespace(get_next=lambda: next(feed, None))
    static_options = {"activation_type": quantization.QuantType.QUInt8, "op_types_to_quantize": ["MatMul", "Conv"]}
    quantization.quantize_static(fp32_path, static_path, reader, **static_options, **common_options)
    return paths


def list_baselines(
    checkpoint: Checkpoint, onnx_paths: dict[str, Path], shape: tuple[int, ...]
) -> Iterator[BaselineBackend]:
    """Yield each baseline that loads, from `checkpoint` and `onnx_paths`, for inputs of `shape`."""
    torch._inductor.config.freezing = True
    use_bf16 = hardware.has_cpu_bf16()
    yield BaselineBackend("PyTorch eager, FP32", _create_torch_function(_EndToEndModule(checkpoint).eval(), False))
    if use_bf16:
        yield BaselineBackend("PyTorch eager, BF16", _create_torch_function(_EndToEndModule(checkpoint).eval(), True))
    compiled = torch.compile(_EndToEndModule(checkpoint).eval(), dynamic=False)
    yield BaselineBackend(
        f"torch.compile, {'BF16' if use_bf16 else 'FP32'}", _create_torch_function(compiled, use_bf16)
    )
    for variant, path in onnx_paths.items():
        yield BaselineBackend(f"torch.onnx export, ONNX Runtime{variant}", _create_onnxruntime_function(path))
        if "dynamic" in variant:
            continue
        try:
            yield BaselineBackend(
                name := f"torch.onnx export, OpenVINO{variant}", _create_openvino_function(path, shape)
            )
        except RuntimeError as error:
            print(f"{name} does not load: {str(error).strip().splitlines()[-1]}")
