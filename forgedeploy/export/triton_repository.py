"""Write a model repository for NVIDIA's Triton Inference Server from a bundle's plugin-free artifacts."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from forgedeploy.export.onnx_model import with_score
from forgedeploy.runtime.bundle import GRAPH, PLAN, Bundle
from forgedeploy.runtime.profiles import Profile, as_profiles
from forgedeploy.utils.files import encode_json
from forgedeploy.utils.progress import log

_DEFAULT_CONFIG = "config.pbtxt"
_TENSORRT_CONFIG = "configs/tensorrt.pbtxt"
"""The server reads this file only with --model-config-name=tensorrt.

By default it exits if any model fails to load, which a plan does on another TensorRT version or GPU.
"""

# TF32 is on by default, and would round the layers that must stay FP32.
_ONNX_RUNTIME_SETTINGS = """platform: "onnxruntime_onnx"
output { name: "score" data_type: TYPE_FP32 dims: [1] reshape { shape: [] } }
dynamic_batching { }
optimization { execution_accelerators {
  gpu_execution_accelerator { name: "cuda" parameters { key: "use_tf32" value: "0" } }
} }
"""
_PYTHON_SETTINGS = 'backend: "python"\ninstance_group { kind: KIND_CPU count: 4 }\n'


class _Signature(NamedTuple):
    """A model's name and tensor names."""

    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


def write_repository(repository: Path, bundle: Bundle) -> None:
    """Write the models of `bundle` into the directory `repository`, with an ensemble unless the model is tiled."""
    model_name, size, profiles = bundle.card.model, bundle.card.preprocessing.size, as_profiles(bundle.profiles)
    max_batch_size, plan_batch_size = max(profile.maximum for profile in profiles), _get_plan_batch_size(bundle)

    def write_file(model: _Signature, name: str, content: bytes) -> None:
        (path := repository / model.name / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)

    def write_config(model: _Signature, settings: str, name: str = _DEFAULT_CONFIG) -> None:
        batch_size = plan_batch_size if name == _TENSORRT_CONFIG else max_batch_size
        write_file(model, name, (_format_signature(model, size, batch_size) + settings).encode())
        write_file(model, "card.json", encode_json(bundle.card.to_json()))

    network = _Signature(model_name, ("images",), ("probability",))
    write_config(network, _ONNX_RUNTIME_SETTINGS)
    write_file(network, f"1/{GRAPH}", with_score(bundle.read(GRAPH), bundle.card))
    if plan_batch_size:
        write_config(network, _format_tensorrt_settings(profiles, plan_batch_size), _TENSORRT_CONFIG)
        write_file(network, f"1/{PLAN}", bundle.read(PLAN))
    if bundle.card.preprocessing.tiled:
        log.warning("No ensemble was written, because an ensemble cannot run a tiled model. Use `forgedeploy serve`.")
        return

    prepare = _Signature(f"{model_name}-prepare", ("photo",), ("images", "shape"))
    finish = _Signature(f"{model_name}-finish", ("probability", "shape"), ("score", "verdict", "mask"))
    for step, name in ((prepare, "Prepare"), (finish, "Finish")):
        code = f"from forgedeploy.serving.triton_steps import {name}\n\n\nclass TritonPythonModel({name}):\n    pass\n"
        write_config(step, _PYTHON_SETTINGS)
        write_file(step, "1/model.py", code.encode())
    ensemble = _Signature(f"{model_name}-locate", prepare.inputs, finish.outputs)
    schedule = "".join(map(_format_ensemble_step, (prepare, network, finish)))
    # An ensemble's max_batch_size must not exceed that of any step, so it needs each configuration that a step has.
    for name in (_DEFAULT_CONFIG, _TENSORRT_CONFIG) if plan_batch_size else (_DEFAULT_CONFIG,):
        write_config(ensemble, f'platform: "ensemble"\nensemble_scheduling {{\n{schedule}}}\n', name)
    write_file(ensemble, "1/README.txt", b"The server needs this directory. Git and object stores drop an empty one.\n")


def _get_plan_batch_size(bundle: Bundle) -> int:
    """Return the largest batch size up to which the server can run the plan of `bundle`, or 0 if it cannot run it.

    The server does not pad batches, so a profile must cover every batch size from 1 up to that size.
    """
    # The server's TensorRT backend is classic TensorRT, which cannot load a TensorRT-RTX plan.
    if not bundle.report.get("engines", {}).get(PLAN, {}).get("library", "").startswith("tensorrt "):
        return 0
    batch_size = 0
    for profile in sorted(as_profiles(bundle.profiles)):
        if profile.minimum <= batch_size + 1:
            batch_size = max(batch_size, profile.maximum)
    if not batch_size:
        log.warning("The plan was omitted, because no profile covers batch size 1. Build with --batch 1,8,32.")
    return batch_size


def _format_signature(model: _Signature, size: int, max_batch_size: int) -> str:
    tensor_specs = {
        "photo": "TYPE_STRING dims: [1]",
        "images": f"TYPE_UINT8 dims: [{size}, {size}, 3]",
        "shape": "TYPE_INT32 dims: [2]",
        "probability": f"TYPE_FP32 dims: [{size}, {size}]",
        "score": "TYPE_FP32 dims: [1]",
        "verdict": "TYPE_INT32 dims: [1]",
        "mask": "TYPE_STRING dims: [1]",
    }
    return f'name: "{model.name}"\nmax_batch_size: {max_batch_size}\n' + "".join(
        f'{direction} {{ name: "{tensor_name}" data_type: {tensor_specs[tensor_name]} }}\n'
        for direction, tensor_names in (("input", model.inputs), ("output", model.outputs))
        for tensor_name in tensor_names
    )


def _format_tensorrt_settings(profiles: Sequence[Profile], max_batch_size: int) -> str:
    indices = ", ".join(f'"{index}"' for index, profile in enumerate(profiles) if profile.minimum <= max_batch_size)
    instance_group = f"instance_group {{ kind: KIND_GPU profile: [{indices}] }}"
    return f'platform: "tensorrt_plan"\ndynamic_batching {{ }}\n{instance_group}\n'


def _format_ensemble_step(step: _Signature) -> str:
    mappings = "".join(
        f'    {direction}_map {{ key: "{tensor_name}" value: "{tensor_name}" }}\n'
        for direction, tensor_names in (("input", step.inputs), ("output", step.outputs))
        for tensor_name in tensor_names
    )
    return f'  step {{\n    model_name: "{step.name}"\n    model_version: -1\n{mappings}  }}\n'
