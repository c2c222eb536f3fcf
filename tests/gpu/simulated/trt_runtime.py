"""Test doubles of TensorRT's runtime, engine and contexts.

No object keeps another alive, so that an incorrect release order is detected.
"""

import math
import pickle
import types

import numpy as np
import tensorrt_rtx as real

from tests.gpu.simulated import graphs
from tests.gpu.simulated.machine import WorkItem, map_memory
from tests.gpu.simulated.trt_builder import MAGIC, make_field_collection

WORKSPACE_BYTES_PER_IMAGE = 1 << 16


class TrackedObject:
    """An object whose lifetime the machine tracks. The objects with the IDs in `parents` must outlive it."""

    def __init__(self, module, logger, *parents):
        self._module, self._logger, self._machine, self._parents = module, logger, module.machine, set(parents)
        self._id = type(self).__name__, next(self._machine.id_counter)
        self._machine.live_objects.add(self._id)

    def __setattr__(self, name, value):
        assert name.startswith("_") or hasattr(type(self), name), f"{type(self).__name__} has no {name}"
        super().__setattr__(name, value)

    def __del__(self):
        self._machine.live_objects.discard(self._id)
        for class_name, _ in self._parents - self._machine.live_objects:
            self._machine.check_without_raising(False, f"{class_name} was released before its {self._id[0]}")

    def _report_error(self, message, result=None):
        return self._module.report_error(self._logger, message, result)


class Runtime(TrackedObject):
    def deserialize_cuda_engine(self, serialized_engine):
        machine, content = self._machine, bytes(serialized_engine)
        machine.counts["load"] += 1
        if not content.startswith(MAGIC) or machine.inject_fault("no engine"):
            return self._report_error("Serialization assertion failed: the plan is not for this runtime.")
        plan = pickle.loads(content.removeprefix(MAGIC))
        if plan["library"] != (self._module.__name__, self._module.__version__):
            return self._report_error("The engine plan file is not compatible with this version of TensorRT.")
        if machine.gpus[machine.device][1] not in plan["sm_versions"]:
            return self._report_error("The engine plan file is generated on an incompatible device.")
        if any(key not in self._module.creators for key, _ in plan["plugins"].values()):
            return self._report_error("Cannot deserialize a plugin, since its creator is not in the registry.")
        return ICudaEngine(self, plan)


class IRuntimeCache(TrackedObject):
    _sizes = frozenset()

    def serialize(self):
        return memoryview(bytes(sorted(self._sizes)))

    def deserialize(self, blob):
        if self._machine.inject_fault("kernels rejected"):
            return self._report_error("The runtime cache is for another environment.", False)
        self._sizes = frozenset(bytes(blob))
        return True


class IRuntimeConfig(TrackedObject):
    cuda_graph_strategy = dynamic_shapes_kernel_specialization_strategy = _strategy = _cache_state = None

    def set_execution_context_allocation_strategy(self, strategy):
        self._strategy = strategy

    def create_runtime_cache(self):
        return IRuntimeCache(self._module, self._logger, *self._parents)

    def set_runtime_cache(self, cache):
        self._cache_state = vars(cache)  # Share the cache's state without keeping the cache alive.
        self._parents.add(cache._id)
        return True


class EngineInspector(TrackedObject):
    def get_layer_information(self, layer_index, format):
        return self._layers[layer_index]


class ICudaEngine(TrackedObject):
    def __init__(self, runtime, plan):
        super().__init__(runtime._module, runtime._logger, runtime._id)
        self._plan, self._device, self._plugins = plan, self._machine.device, {}
        for name, (key, fields) in plan["plugins"].items():
            creator = self._module.creators[key]
            self._plugins[name] = creator.create_plugin(name, make_field_collection(fields), real.TensorRTPhase.RUNTIME)

    @property
    def num_optimization_profiles(self):
        return len(self._plan["profiles"])

    @property
    def num_layers(self):
        return len(self._plan["layers"])

    def get_tensor_profile_shape(self, name, profile_index):
        return [real.Dims(shape) for shape in self._plan["profiles"][profile_index]]

    def get_device_memory_size_for_profile_v2(self, profile_index):
        return self._plan["profiles"][profile_index][2][0] * WORKSPACE_BYTES_PER_IMAGE

    def create_engine_inspector(self):
        (inspector := EngineInspector(self._module, self._logger, self._id))._layers = self._plan["layers"]
        return inspector

    def create_runtime_config(self):
        return IRuntimeConfig(self._module, self._logger, self._id)

    def create_execution_context(self, strategy):
        self._machine.require(self._machine.device == self._device, "a context is on another device than its engine")
        if self._machine.inject_fault("no context"):
            return self._report_error("Cuda Runtime (out of memory)")
        config = strategy if isinstance(strategy, IRuntimeConfig) else None
        is_user_managed = (
            config._strategy if config else strategy
        ) == real.ExecutionContextAllocationStrategy.USER_MANAGED
        self._machine.require(is_user_managed, "a context without USER_MANAGED memory allocates for the largest batch")
        return IExecutionContext(self, config)


class IExecutionContext(TrackedObject):
    profiler = None

    def __init__(self, engine, config):
        super().__init__(engine._module, engine._logger, engine._id, *([config._id] if config else []))
        self._plan, self._engine_id, self._cache_state = engine._plan, engine._id, config and config._cache_state
        self._plugins = {name: plugin.attach_to_context(None) for name, plugin in engine._plugins.items()}
        self._profile, self._shape, self._is_warmed_up, self._addresses, self._streams = 0, None, False, {}, []
        self._partitioned_graph = self._values = None

    def __del__(self):
        machine = self._machine
        machine.check_without_raising(
            not any(stream_state.pending for stream_state in self._streams),
            "a context was released with work in flight",
        )
        machine.check_without_raising(
            all(self._id not in captured_context_ids for _, captured_context_ids in machine.graphs.values()),
            "a graph outlived its context",
        )
        for block in machine.blocks:
            block.context_ids.discard(self._id)
        super().__del__()

    def set_optimization_profile_async(self, profile_index, stream_handle):
        self._machine.get_stream(stream_handle)
        if self._machine.inject_fault("no profile"):
            return False
        self._profile, self._shape = profile_index, None
        return True

    def set_input_shape(self, name, shape):
        min_shape, _, max_shape = self._plan["profiles"][self._profile]
        if (
            self._machine.inject_fault("no shape")
            or tuple(shape[1:]) != min_shape[1:]
            or not min_shape[0] <= shape[0] <= max_shape[0]
        ):
            return False
        self._shape, self._is_warmed_up = tuple(shape), False
        return True

    def update_device_memory_size_for_shapes(self):
        self._machine.require(self._shape, "the workspace was sized before the shape was set")
        return self._shape[0] * WORKSPACE_BYTES_PER_IMAGE

    def set_device_memory(self, memory, size):
        self._machine.find_block(memory, size)
        self._bind("workspace", memory)
        self._workspace_bytes = size

    def set_tensor_address(self, name, memory):
        if self._machine.inject_fault("no address") or name not in ("images", "probability"):
            return False
        self._bind(name, memory)
        return True

    def _bind(self, name, address):
        self._machine.require(address % 256 == 0, f"the address of {name} is not aligned to 256 bytes")
        self._machine.find_block(address, 1).context_ids.add(self._id)
        self._addresses[name] = address

    def execute_async_v3(self, stream_handle):
        machine, shape = self._machine, self._shape
        machine.require(shape and len(self._addresses) == 3, "an enqueue before the shape and addresses were set")
        machine.require(self._workspace_bytes >= shape[0] * WORKSPACE_BYTES_PER_IMAGE, "the workspace is too small")
        stream_state = machine.get_stream(stream_handle)
        machine.require(
            self._is_warmed_up or stream_state.captured is None,
            "the first enqueue after a change of shape was captured",
        )
        sizes = {
            "images": math.prod(shape),
            "probability": 4 * math.prod(shape[:3]),
            "workspace": self._workspace_bytes,
        }
        blocks = tuple(machine.find_block(self._addresses[name], size) for name, size in sizes.items())
        fault_context = {"size": shape[0], "stream": stream_handle}
        if machine.inject_fault("enqueue refused", **fault_context):
            return self._report_error("Enqueue failed.", False)
        if machine.inject_fault("logs an error and returns True", **fault_context):
            return self._report_error("Error Code 1: a kernel could not be compiled.", True)
        if self._cache_state is not None and shape[0] not in (
            compiled_sizes := self._cache_state.get("_sizes", frozenset())
        ):
            self._cache_state["_sizes"] = compiled_sizes | {shape[0]}
            machine.counts["compile"] += 1
        for layer in self._plan["layers"] if self.profiler else ():
            machine.require(stream_state.captured is None, "a profiled enqueue was captured")
            self.profiler.report_layer_time(layer.split(",")[0].removeprefix("Name: "), 0.01)
        self._is_warmed_up, self._streams = True, [stream_state]
        stream_state.captured_context_ids.add(self._id)
        stream_state.engine_ids.add(self._engine_id)
        inputs = map_memory(self._addresses["images"], sizes["images"]).reshape(shape)
        outputs = map_memory(self._addresses["probability"], sizes["probability"]).view(np.float32).reshape(shape[:3])
        if self._plugins:
            self._enqueue_with_plugins(stream_handle, inputs, outputs, blocks)
        else:
            machine.submit(
                stream_handle,
                WorkItem(_make_compute_function(machine, self._plan["graph"], inputs, outputs, fault_context), blocks),
            )
        return True

    def _enqueue_with_plugins(self, stream, inputs, outputs, blocks):
        if not self._partitioned_graph:
            self._partitioned_graph = partitioned_graph = graphs.PartitionedGraph(self._plan["graph"], len(inputs))
            self._values = _TensorStore(
                partitioned_graph, partitioned_graph.constants | {"images": inputs, "probability": outputs}
            )
        values = self._values
        for step in self._partitioned_graph.steps:
            if callable(step):
                self._machine.submit(stream, WorkItem(lambda step=step: step(values), blocks))
                continue
            plugin, tensors = (
                self._plugins[step.name],
                [[values[name] for name in names] for names in (step.input, step.output)],
            )
            descs = [[_make_tensor_desc(array) for array in arrays] for arrays in tensors]
            self._machine.require(
                _is_plugin_compatible(plugin, *descs), "a plugin's inputs and outputs do not match those of its node"
            )
            plugin.on_shape_change(*descs)
            plugin.set_tactic(0)
            plugin.enqueue(*descs, *([array.ctypes.data for array in arrays] for arrays in tensors), 0, stream)
            self._machine.counts["plugin enqueue"] += 1


class _TensorStore(dict):
    """A mapping from tensor names to arrays that allocates a missing tensor on first access."""

    def __init__(self, partitioned_graph, initial_values):
        super().__init__(initial_values)
        self._partitioned_graph = partitioned_graph

    def __missing__(self, name):
        return self.setdefault(name, self._partitioned_graph.allocate_tensor(name))


def _make_tensor_desc(array):
    desc = real.PluginTensorDesc()
    desc.type, desc.dims = getattr(real, array.dtype.name), real.Dims(array.shape)
    desc.format = real.TensorFormat.LINEAR
    return desc


def _is_plugin_compatible(plugin, inputs, outputs):
    """Return whether `plugin` passes the builder's type, shape and format queries, with integers as symbolic shapes."""
    expr_builder = types.SimpleNamespace(constant=int, operation=lambda _, left, right: left // right)
    dynamic_descs = [types.SimpleNamespace(desc=desc) for desc in (*inputs, *outputs)]
    return (
        plugin.get_output_data_types([desc.type for desc in inputs]) == [desc.type for desc in outputs]
        and plugin.get_output_shapes([tuple(desc.dims) for desc in inputs], [], expr_builder)
        == [tuple(outputs[0].dims)]
        and all(
            plugin.supports_format_combination(position, dynamic_descs, len(inputs))
            for position in range(len(dynamic_descs))
        )
    )


def _make_compute_function(machine, graph, inputs, outputs, fault_context):
    """Return a function that runs `graph` on `inputs` and writes to `outputs`, subject to the injected faults."""

    def compute():
        if machine.inject_fault("writes nothing", **fault_context):
            return
        predictions = graphs.create_inference_function(graph)(inputs)
        if corrupt := machine.inject_fault("wrong rows", **fault_context):
            predictions = corrupt(predictions)
        outputs[:] = predictions

    return compute
