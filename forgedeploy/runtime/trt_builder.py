"""Build serialized engines (plans) with classic TensorRT or TensorRT-RTX."""

import platform
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from forgedeploy import hardware
from forgedeploy.runtime.backend_selection import is_installed
from forgedeploy.runtime.gpu_support import CLASSIC
from forgedeploy.runtime.profiles import Profile
from forgedeploy.runtime.trt_library import TensorRtLibrary, select_builder_library
from forgedeploy.utils import cache

_LAYER_PATTERN = re.compile(r"^Name: (.*?), LayerType: (\w+), Inputs: (.*?)Outputs: (.*)", re.MULTILINE)
_LATER_PROFILE_PATTERN = re.compile(r"\[profile \d|_myl[1-9]\d*_\d+$")
_MATMUL_TYPE_PATTERN = re.compile("gemm|convolution|correlation|fusion", re.IGNORECASE)
_SYNC_LAYER_TYPES = ("wait", "signal")
_MIN_PLUGIN_VERSION = (10, 7)


@dataclass(frozen=True)
class Plan:
    """A serialized TensorRT engine and its build information."""

    content: bytes
    metadata: dict[str, Any]
    """The build target, and statistics from the builder's layer list for the first profile."""
    layers: list[tuple[str, str, str, str]]
    """For each layer: its name, its type, its inputs, and its outputs followed by its source ONNX nodes."""

    @property
    def int8_layers(self) -> list[str]:
        """The names of the matrix multiplication and convolution layers that have INT8 inputs."""
        return [
            name
            for name, layer_type, inputs, _ in self.layers
            if _MATMUL_TYPE_PATTERN.search(layer_type) and "Int8" in inputs
        ]


def get_build_target(library: TensorRtLibrary, device_index: int) -> dict[str, str]:
    """Return the library and GPU that a plan must match to run with `library` on `device_index`.

    A TensorRT-RTX plan runs on every GPU that the library supports, so its target names no GPU.
    """
    if library.name != CLASSIC:
        return {"library": library.title}
    return {
        "library": library.title,
        "card": f"{hardware.list_gpus()[device_index].name}, {platform.system()} {platform.machine()}",
    }


def get_plugin_unavailable_reason(device_index: int = 0) -> str | None:
    """Return why the TensorRT plugins cannot run on `device_index`, or None."""
    if not isinstance(library := select_builder_library(device_index), TensorRtLibrary) or library.name != CLASSIC:
        return "TensorRT-RTX has no plugins, and classic TensorRT (the `tensorrt` extra) needs a GPU"
    if library.version < _MIN_PLUGIN_VERSION:
        return "plugins need TensorRT 10.7 or newer"
    if not (is_installed("torch") and is_installed("triton")):
        return "the plugins need torch and Triton"
    import torch

    return None if device_index < torch.cuda.device_count() else "the plugins need a build of torch with CUDA"


def build_plan(
    library: TensorRtLibrary, graph: bytes, profiles: Sequence[Profile], device_index: int = 0, plugins: bool = False
) -> Plan:
    """Build a plan from the serialized ONNX `graph`, with an optimization profile for each of `profiles`.

    With `plugins`, the graph's custom nodes run as TensorRT plugins instead of being inlined.
    """
    trt, is_classic = library.trt, library.name == CLASSIC
    if is_classic:
        from forgedeploy.runtime.cuda import use_device

        use_device(device_index)
    if plugins:
        from forgedeploy.kernels.plugins import register_plugins

        register_plugins(trt)
    graph = _prepare_graph(graph, plugins)
    timing_cache_key = "timings", *get_build_target(library, device_index).values()
    with library.capture_log("read the ONNX graph") as log_capture:
        builder = trt.Builder(library.logger)
        # TensorRT versions without this flag are always strongly typed.
        strongly_typed_flag = getattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
        network = builder.create_network(0 if strongly_typed_flag is None else 1 << int(strongly_typed_flag))
        parser = trt.OnnxParser(network, library.logger)
        log_capture.check(parser.parse(graph))
    with library.capture_log("build an engine") as log_capture:
        config = builder.create_builder_config()
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
        shape = tuple(network.get_input(0).shape)[1:]
        for batch_sizes in profiles:
            profile = builder.create_optimization_profile()
            profile.set_shape("images", *((batch_size, *shape) for batch_size in batch_sizes))
            log_capture.check(config.add_optimization_profile(profile) >= 0)
        if is_classic:  # TensorRT-RTX does not time tactics at build time.
            config.clear_flag(trt.BuilderFlag.TF32)
            timing_cache = config.create_timing_cache(bytes(cache.read_entry(*timing_cache_key) or b""))
            log_capture.check(config.set_timing_cache(timing_cache, ignore_mismatch=False))
        content = builder.build_serialized_network(network, config)
        # The builder logs an error for each tactic that it skips, so only the return value indicates failure.
        if content is not None:
            log_capture.errors.clear()
        log_capture.check(content is not None)
    if is_classic:
        cache.write_entry(*timing_cache_key, content=bytes(timing_cache.serialize()))
    return _create_plan(
        bytes(content),
        _inspect_layers(library, content) if is_classic else log_capture.layers,
        get_build_target(library, device_index),
    )


def _prepare_graph(graph: bytes, plugins: bool) -> bytes:
    """Return `graph` without the score output, which the CPU computes. Inline custom nodes unless `plugins` is set.

    Without inlining, a plugin that was registered earlier in this process would be used for its node.
    """
    import onnx
    import onnx.inliner

    model = onnx.load_from_string(graph)
    output_node_index = next(
        index for index, node in enumerate(model.graph.node) if node.output[0] == model.graph.output[0].name
    )
    del model.graph.node[output_node_index + 1 :], model.graph.output[1:]
    return bytes((model if plugins else onnx.inliner.inline_local_functions(model)).SerializeToString())


def _inspect_layers(library: TensorRtLibrary, content: Any) -> list[str]:
    """Return the layer descriptions of the plan `content`, which classic TensorRT reports only for a loaded engine.

    Return [] if the plan does not load: the parity check reports that failure.
    """
    runtime = library.trt.Runtime(library.logger)
    if (engine := runtime.deserialize_cuda_engine(content)) is None:
        return []
    inspector, layer_format = engine.create_engine_inspector(), library.trt.LayerInformationFormat.ONELINE
    lines = [inspector.get_layer_information(index, layer_format) for index in range(engine.num_layers)]
    lines.append(f"Total Activation Memory: {engine.get_device_memory_size_for_profile_v2(0)}")
    del inspector, engine  # Both must be destroyed before the runtime.
    return lines


def _create_plan(content: bytes, lines: list[str], build_target: dict[str, str]) -> Plan:
    dump = "\n".join(lines)
    layers = [
        layer
        for layer in _LAYER_PATTERN.findall(dump)
        if layer[1] not in _SYNC_LAYER_TYPES and not _LATER_PROFILE_PATTERN.search(layer[0])
    ]
    memory_match = re.search(r"Total Activation Memory: (\d+)", dump)
    statistics = {
        "layers": len(layers) or None,
        "fused_attentions": sum("_gemm_mha" in name for name, *_ in layers) if layers else None,
        "activation_bytes": int(memory_match[1]) if memory_match else None,
    }
    return Plan(content, {**build_target, **statistics}, layers)
