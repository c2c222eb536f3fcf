"""Test doubles of TensorRT's builder classes. A plan holds the ONNX graph, the library version and the target GPUs."""

import pickle
import types

import numpy as np
import onnx
import tensorrt_rtx as real

RTX_SM_VERSIONS = (80, 86, 89, 120, 121)
MAGIC = b"A SIMULATED PLAN"


class IPluginRegistry:
    def __init__(self, module):
        self._module = module

    def register_creator(self, creator, plugin_namespace=""):
        self._module.machine.require(self._module.is_classic, "TensorRT-RTX aborts on a registered plugin")
        if self._module.machine.inject_fault("no registration"):
            return False
        return self._module.creators.setdefault((creator.name, plugin_namespace), creator) is creator


class INetworkDefinition:
    def get_input(self, index):
        dims = self.model.graph.input[index].type.tensor_type.shape.dim
        return types.SimpleNamespace(shape=[dim.dim_value or -1 for dim in dims])


class OnnxParser:
    def __init__(self, module, network, logger):
        self._module, self._network, self._logger = module, network, logger

    def parse(self, model):
        try:
            self._network.content, self._network.model = model, onnx.load_from_string(model)
        except Exception as error:
            return self._module.report_error(self._logger, f"Failed to parse the ONNX model: {error}", False)
        self._network.plugins = {}
        for node in self._network.model.graph.node:  # As in the real parser, a plugin overrides a function body.
            if creator := self._module.creators.get((node.op_type, node.domain)):
                attributes = {
                    attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute
                }
                values = {
                    field.name: np.array([attributes[field.name]], field.data.dtype) for field in creator.field_names
                }
                plugin = creator.create_plugin(node.name, make_field_collection(values), real.TensorRTPhase.BUILD)
                runtime_plugin = plugin.clone().get_capability_interface(real.PluginCapabilityType.RUNTIME)
                fields = {field.name: field.data.copy() for field in runtime_plugin.get_fields_to_serialize()}
                self._network.plugins[node.name] = (node.op_type, node.domain), fields
        return True


def make_field_collection(values):
    """Return a PluginFieldCollection of `values`, which maps field names to float32 or int32 arrays."""
    field_types = {"float32": real.PluginFieldType.FLOAT32, "int32": real.PluginFieldType.INT32}
    return real.PluginFieldCollection(
        [real.PluginField(name, value, field_types[value.dtype.name]) for name, value in values.items()]
    )


class IOptimizationProfile:
    def set_shape(self, input, min, opt, max):
        self.shapes = [tuple(shape) for shape in (min, opt, max)]


class ITimingCache:
    def __init__(self, content):
        self.content = content

    def serialize(self):
        return memoryview(self.content)


class IBuilderConfig:
    __slots__ = ("_flags", "_profiles", "_timing_cache", "profiling_verbosity")

    def __init__(self):
        self._profiles, self._flags, self._timing_cache = [], {real.BuilderFlag.TF32}, None

    def add_optimization_profile(self, profile):
        self._profiles.append(profile.shapes)
        return len(self._profiles) - 1

    def clear_flag(self, flag):
        self._flags.discard(flag)

    def create_timing_cache(self, serialized_timing_cache):
        return ITimingCache(serialized_timing_cache)

    def set_timing_cache(self, cache, ignore_mismatch):
        self._timing_cache = cache
        return True


class Builder:
    def __init__(self, module, logger):
        self._module, self._logger, self._machine = module, logger, module.machine

    def create_network(self, flags=0):
        return INetworkDefinition()

    def create_builder_config(self):
        return IBuilderConfig()

    def create_optimization_profile(self):
        return IOptimizationProfile()

    def build_serialized_network(self, network, config):
        machine, is_classic = self._machine, self._module.is_classic
        machine.counts["build"] += 1
        if machine.inject_fault("no plan", plugins=bool(network.plugins)):
            return self._module.report_error(self._logger, "Could not find any implementation for a node.")
        gpu_name, sm = machine.gpus[machine.device]
        if is_classic:
            machine.require(real.BuilderFlag.TF32 not in config._flags, "TF32 would round the FP32 layers")
            machine.require(
                config._timing_cache.content in (b"", gpu_name.encode()), "the timing cache is from another GPU"
            )
            machine.counts["timings reused"] += bool(config._timing_cache.content)
            config._timing_cache.content = gpu_name.encode()
            self._logger.log(real.ILogger.ERROR, "Skipping tactic 0x1 due to an exception.")
        plan = {
            "library": (self._module.__name__, self._module.__version__),
            "sm_versions": (sm,) if is_classic else RTX_SM_VERSIONS,
            "profiles": config._profiles,
            "plugins": network.plugins,
            "graph": network.content,
            "layers": [
                f"Name: {node.name}, LayerType: {node.op_type}, Inputs: [], Outputs: []"
                for node in network.model.graph.node
            ],
        }
        if not is_classic:
            self._logger.log(real.ILogger.VERBOSE, "\n".join(plan["layers"]))
        return memoryview(MAGIC + pickle.dumps(plan))
