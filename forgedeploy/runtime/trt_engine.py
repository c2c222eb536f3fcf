"""A TensorRT engine loaded on a GPU, and the execution slots that run it.

TensorRT destroys an object when its last Python reference is dropped, and the order matters. Each object therefore has
one owner and is never stored in a local variable, where a traceback could keep it alive.
"""

import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import numpy as np

from forgedeploy import hardware
from forgedeploy.errors import BackendError
from forgedeploy.runtime import cuda
from forgedeploy.runtime.gpu_support import RTX
from forgedeploy.runtime.profiles import Profile, get_graph_batch_sizes
from forgedeploy.runtime.trt_library import TensorRtLibrary
from forgedeploy.utils import cache

_SENTINEL_BYTE = 0xFF
"""Four of these bytes form a float32 NaN that no arithmetic produces."""
_SENTINEL_BITS = np.uint32(0xFFFFFFFF)


class Engine:
    """Owns a deserialized TensorRT engine, its runtime and its execution slots."""

    def __init__(self, library: TensorRtLibrary, device_index: int, plugins: bool) -> None:
        self.library, self.device_index, self.plugins = library, device_index, plugins
        self.slots: list[ExecutionSlot] = []
        self._runtime: Any = None
        self._engine: Any = None
        self._config: Any = None
        self._runtime_cache: Any = None

    def load(self, plan: bytes | memoryview, plan_digest: str) -> None:
        """Deserialize `plan`. `plan_digest` identifies it in the key of the runtime cache."""
        trt = self.library.trt
        cuda.use_device(self.device_index)
        if self.plugins:
            from forgedeploy.kernels.plugins import register_plugins

            register_plugins(trt)
        with self.library.capture_log("load the plan") as log_capture:
            # `engine_host_code_allowed` stays off: an untrusted plan must not run code on the host.
            self._runtime = trt.Runtime(self.library.logger)
            self._engine = self._runtime.deserialize_cuda_engine(plan)
            log_capture.check(self._engine is not None)
            profile_count = self._engine.num_optimization_profiles
            shapes = list(map(partial(self._engine.get_tensor_profile_shape, "images"), range(profile_count)))
        self.profile_indices = get_graph_batch_sizes([Profile(*(shape[0] for shape in profile)) for profile in shapes])
        self.input_shape = tuple(shapes[0][0])[1:]
        self._runtime_cache_key = (
            "kernels",
            plan_digest,
            self.library.title,
            str(hardware.list_gpus()[self.device_index]),
        )
        if self.library.name == RTX:
            self._configure_compiler()

    def _configure_compiler(self) -> None:
        """Configure TensorRT-RTX, which compiles its kernels on first use and captures CUDA graphs itself."""
        trt = self.library.trt
        with self.library.capture_log("configure its compiler") as log_capture:
            self._config = self._engine.create_runtime_config()
            log_capture.check(self._config is not None)
            self._config.set_execution_context_allocation_strategy(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
            self._config.cuda_graph_strategy = trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
            eager = trt.DynamicShapesKernelSpecializationStrategy.EAGER
            self._config.dynamic_shapes_kernel_specialization_strategy = eager
            self._runtime_cache = self._config.create_runtime_cache()
            log_capture.check(self._runtime_cache is not None)
            if cache_entry := cache.read_entry(*self._runtime_cache_key):
                # A rejected entry leaves the runtime cache empty, which only causes recompilation.
                self._runtime_cache.deserialize(cache_entry)
                log_capture.errors.clear()
            log_capture.check(self._config.set_runtime_cache(self._runtime_cache))

    def create_context(self) -> Any:
        """Return a new execution context whose device memory the caller must provide."""
        user_managed = self.library.trt.ExecutionContextAllocationStrategy.USER_MANAGED
        return self._engine.create_execution_context(user_managed if self._config is None else self._config)

    def save_runtime_cache(self) -> None:
        """Write the kernels that TensorRT-RTX has compiled to the disk cache."""
        if self._runtime_cache is not None and (serialized_cache := self._runtime_cache.serialize()) is not None:
            cache.write_entry(*self._runtime_cache_key, content=bytes(serialized_cache))

    def get_slot(self, index: int) -> "ExecutionSlot":
        """Return the execution slot at `index`, creating it if `index` is the next unused index."""
        if index == len(self.slots):
            self.slots.append(ExecutionSlot(self))
        return self.slots[index]

    def release(self) -> None:
        """Release in the order that TensorRT requires: work, graphs, contexts, config, engine, memory, streams."""
        with suppress(BackendError):  # Host objects must be freed even after a GPU failure.
            cuda.use_device(self.device_index)
        for slot in self.slots:
            slot.reset_contexts()
        self._config = None
        self._runtime_cache = None
        self._engine = None
        self._runtime = None
        while self.slots:
            self.slots.pop().free()


class SlotLaunch:
    """One launch in an execution slot. Its submitter and the slot's next user may both wait for it."""

    def __init__(self, collect_output: Callable[[], None]) -> None:
        self._collect_output: Callable[[], None] | None = collect_output
        self._lock = threading.Lock()
        self._error_message: str | None = None

    @property
    def is_pending(self) -> bool:
        """Whether the output is still in the slot's buffers."""
        return self._collect_output is not None

    def wait(self) -> None:
        """Block until the output is at its destination. Raise BackendError if it failed or was cancelled."""
        with self._lock:
            if self._collect_output:
                try:
                    self._collect_output()
                except BaseException as error:
                    self._error_message = str(error) or "The batch was interrupted. Submit it again."
                    raise
                finally:
                    self._collect_output = None
            elif self._error_message:
                raise BackendError(self._error_message)

    def cancel(self) -> None:
        """Discard the output if it is still pending, because the slot's buffers are about to be reused or freed."""
        with self._lock:
            if self._collect_output:
                self._collect_output = None
                self._error_message = "The model was closed or reset before the batch finished. Submit it again."


class ExecutionSlot:
    """A CUDA stream, buffers that grow to the largest batch so far, and an execution context for each batch size."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._streams, self._memory, self._graphs = ExitStack(), ExitStack(), ExitStack()
        self._stream = cuda.Stream(self._streams)
        self._row_capacity = self._workspace_bytes = 0
        self._contexts: dict[int, Any] = {}  # A CUDA graph needs its context alive and unmodified.
        self.launchers: dict[int, Callable[[], None]] = {}
        self._launch: SlotLaunch | None = None

    @property
    def is_busy(self) -> bool:
        """Whether the slot's buffers hold a launch that nobody has waited for."""
        return self._launch is not None and self._launch.is_pending

    def prepare(self, batch_size: int) -> None:
        """Create the execution context and launcher for `batch_size`, growing the buffers if necessary."""
        engine, stream = self._engine, self._stream
        with engine.library.capture_log(f"prepare a batch of {batch_size}") as log_capture:
            self._contexts[batch_size] = engine.create_context()
            log_capture.check(self._contexts[batch_size] is not None)
            log_capture.check(
                self._contexts[batch_size].set_optimization_profile_async(
                    engine.profile_indices[batch_size], stream.handle
                )
            )
            log_capture.check(self._contexts[batch_size].set_input_shape("images", (batch_size, *engine.input_shape)))
            workspace_bytes = self._contexts[batch_size].update_device_memory_size_for_shapes()
            log_capture.check()
            if batch_size > self._row_capacity or workspace_bytes > self._workspace_bytes:
                self.reset_contexts(keep_batch_size=batch_size)
                self._allocate(max(batch_size, self._row_capacity), max(workspace_bytes, self._workspace_bytes))
            self._contexts[batch_size].set_device_memory(self._workspace, self._workspace_bytes)
            log_capture.check(self._contexts[batch_size].set_tensor_address("images", self._device_input))
            log_capture.check(self._contexts[batch_size].set_tensor_address("probability", self._device_output))
        enqueue = partial(self._enqueue, batch_size)
        enqueue()  # The first run after a change of shape does work that cannot be captured.
        stream.synchronize()
        if engine.library.name == RTX:
            self.launchers[batch_size] = enqueue
        elif engine.plugins:
            from forgedeploy.kernels.plugin_dispatch import capture_graph

            self.launchers[batch_size] = capture_graph(self._graphs, stream.handle, enqueue)
        else:
            self.launchers[batch_size] = stream.capture(self._graphs, enqueue)

    def _allocate(self, row_count: int, workspace_bytes: int) -> None:
        self._row_capacity = self._workspace_bytes = 0
        self._memory.close()
        shape = row_count, *self._engine.input_shape
        self._host_input = cuda.allocate_pinned_array(self._memory, shape, np.uint8)
        self._host_output = cuda.allocate_pinned_array(self._memory, shape[:3], np.float32)
        self._device_input = cuda.allocate_device_memory(self._memory, self._host_input.nbytes)
        self._device_output = cuda.allocate_device_memory(self._memory, self._host_output.nbytes)
        self._workspace = cuda.allocate_device_memory(self._memory, workspace_bytes)
        self._row_capacity, self._workspace_bytes = row_count, workspace_bytes

    def _enqueue(self, batch_size: int) -> None:
        with self._engine.library.capture_log("run the engine") as log_capture:
            log_capture.check(self._contexts[batch_size].execute_async_v3(self._stream.handle))

    def start(self, batch_size: int, inputs: np.ndarray, destination: np.ndarray) -> SlotLaunch:
        """Enqueue inference on `inputs` at the prepared `batch_size`. Waiting for it fills `destination`.

        The host and device output buffers get a sentinel NaN, to detect a launch or a copy that writes nothing.
        """
        host_input, host_output = self._host_input[: len(inputs)], self._host_output[: len(inputs)]
        host_input[:] = inputs
        host_output.view(np.uint32)[:, 0, 0] = _SENTINEL_BITS
        self._stream.upload(self._device_input, host_input)
        self._stream.fill(self._device_output, _SENTINEL_BYTE, host_output.nbytes)
        self.launchers[batch_size]()
        self._stream.download(host_output, self._device_output)
        self._launch = SlotLaunch(partial(self._collect_output, destination))
        return self._launch

    def _collect_output(self, destination: np.ndarray) -> None:
        self._stream.synchronize()
        destination[:] = self._host_output[: len(destination)]
        if (destination.view(np.uint32)[:, 0, 0] == _SENTINEL_BITS).any():
            raise BackendError(
                "TensorRT reported success but wrote no output. Run `forgedeploy doctor`, or choose another --backend."
            )

    def finish(self) -> None:
        """Wait for the launch in flight, if any."""
        launch, self._launch = self._launch, None
        if launch:
            launch.wait()

    def run(self, batch_size: int, inputs: np.ndarray) -> np.ndarray:
        """Run uint8 `inputs` [n, size, size, 3] synchronously and return float32 probabilities [n, size, size]."""
        self.start(batch_size, inputs, outputs := np.empty(inputs.shape[:3], np.float32)).wait()
        return outputs

    def profile_layers(self, batch_size: int, run_count: int) -> dict[tuple[str, str], float]:
        """Return each layer's total milliseconds over `run_count` runs at `batch_size`.

        The runs bypass the CUDA graph, in which layers cannot be timed. A profiler cannot be detached from its context,
        so the contexts are reset afterwards.
        """
        layer_times: dict[tuple[str, str], float] = defaultdict(float)
        profiler_base = self._engine.library.trt.IProfiler

        def report_layer_time(_: object, layer_name: str, ms: float) -> None:
            layer_times[layer_name, "TensorRT"] += ms

        profiler = type("Recorder", (profiler_base,), {"report_layer_time": report_layer_time})()
        self._contexts[batch_size].profiler = profiler
        for _ in range(run_count):
            self._enqueue(batch_size)
            self._stream.synchronize()
        self.reset_contexts()
        if not layer_times:
            raise BackendError("TensorRT reported no per-layer timings. Try `trtexec --dumpProfile` on model.onnx.")
        return layer_times

    def reset_contexts(self, keep_batch_size: int | None = None) -> None:
        """Discard the work in flight, the CUDA graphs and all contexts except that of `keep_batch_size`.

        Each batch size must then be prepared again.
        """
        if self._launch:
            self._launch.cancel()
        self._launch = None
        self._stream.drain()
        self.launchers.clear()
        self._graphs.close()
        for batch_size in self._contexts.keys() - {keep_batch_size}:
            del self._contexts[batch_size]

    def free(self) -> None:
        """Free the buffers and destroy the stream."""
        self._memory.close()
        self._streams.close()
