"""Test doubles of the CUDA driver library and `cuda.bindings.runtime`, with the real status codes and enums."""

import ctypes
import functools

from cuda.bindings import runtime as real

from tests.gpu.simulated.machine import WorkItem, map_memory

Status = real.cudaError_t


class Driver:
    """A test double of the device queries in libcuda."""

    def __init__(self, machine):
        self._machine = machine

    def cuInit(self, flags):
        return 0

    def cuDeviceGetCount(self, count):
        count._obj.value = len(self._machine.gpus)

    def cuDriverGetVersion(self, version):
        version._obj.value = self._machine.driver_version

    def cuDeviceGet(self, device, index):
        device._obj.value = index

    def cuDeviceGetName(self, name, length, device):
        name.value = self._machine.gpus[device.value][0].encode()

    def cuDeviceGetAttribute(self, value, attribute, device):
        value._obj.value = divmod(self._machine.gpus[device.value][1], 10)[(75, 76).index(attribute)]


class Runtime:
    """A test double of the CUDA runtime. Each method returns its result, or a status code on failure."""

    def __init__(self, machine):
        self._machine = machine

    def cudaSetDevice(self, device):
        if self._machine.driver_version < 12000:
            return Status.cudaErrorInsufficientDriver
        if device >= len(self._machine.gpus):
            return Status.cudaErrorInvalidDevice
        self._machine.device = device

    def cudaMalloc(self, size):
        if self._machine.used_bytes + size > self._machine.capacity_bytes or self._machine.inject_fault(
            "out of memory"
        ):
            return Status.cudaErrorMemoryAllocation
        return self._machine.allocate(size, self._machine.device).address

    def cudaMallocHost(self, size):
        return self._machine.allocate(size, None).address

    def cudaFree(self, devPtr):
        self._machine.require(
            (block := self._machine.find_block(devPtr, 1)).device is not None, "cudaFree was called on pinned memory"
        )
        self._machine.free(block)

    def cudaFreeHost(self, ptr):
        self._machine.require(
            (block := self._machine.find_block(ptr, 1)).device is None, "cudaFreeHost was called on device memory"
        )
        self._machine.free(block)

    def cudaStreamCreateWithFlags(self, flags):
        return real.cudaStream_t(self._machine.create_stream(self._machine.device))

    def cudaStreamDestroy(self, stream):
        stream_state = self._machine.get_stream(stream)
        self._machine.require(not stream_state.pending, "a stream was destroyed with work in flight")
        self._machine.require(
            not stream_state.engine_ids & self._machine.live_objects, "a stream was destroyed before its engine"
        )
        del self._machine.streams[int(stream)]

    def cudaStreamSynchronize(self, stream):
        self._machine.synchronize(stream)
        if self._machine.inject_fault("launch failure"):
            return Status.cudaErrorLaunchFailure

    def cudaMemsetAsync(self, devPtr, value, count, stream):
        self._machine.submit(
            stream, WorkItem(lambda: map_memory(devPtr, count).fill(value), (self._machine.find_block(devPtr, count),))
        )

    def cudaMemcpyAsync(self, dst, src, count, kind, stream):
        blocks = self._machine.find_block(dst, count), self._machine.find_block(src, count)
        host_to_device = kind == real.cudaMemcpyKind.cudaMemcpyHostToDevice
        expected_devices = (self._machine.device, None) if host_to_device else (None, self._machine.device)
        self._machine.require(
            tuple(block.device for block in blocks) == expected_devices,
            "the memory types of dst and src do not match the copy kind",
        )
        if not self._machine.inject_fault("copy does nothing", host_to_device=host_to_device):
            self._machine.submit(stream, WorkItem(lambda: ctypes.memmove(dst, src, count), blocks))

    def cudaStreamBeginCapture(self, stream, mode):
        self._machine.begin_capture(stream)

    def cudaStreamEndCapture(self, stream):
        return self._machine.end_capture(stream)

    def cudaGraphInstantiate(self, graph, flags):
        return self._machine.create_graph(*self._machine.graphs[graph])

    def cudaGraphLaunch(self, graphExec, stream):
        self._machine.replay(graphExec, stream)

    def cudaGraphDestroy(self, graph):
        del self._machine.graphs[graph]

    def cudaGraphExecDestroy(self, graphExec):
        del self._machine.graphs[graphExec]


FUNCTION_NAMES = [name for name in vars(Runtime) if name.startswith("cuda")]


def install(machine, patch):
    """Replace the CUDA runtime functions and the driver library with doubles that use `machine`."""

    def wrap_with_status(method):
        @functools.wraps(method)
        def call_with_status(*arguments):
            with machine.lock:
                result = method(*arguments)
            return (result, None) if isinstance(result, Status) else (Status.cudaSuccess, result)

        return call_with_status

    for name in FUNCTION_NAMES:
        patch.setattr(real, name, wrap_with_status(getattr(Runtime(machine), name)))

    class PatchedCdll(ctypes.CDLL):
        def __new__(cls, name, *arguments, **options):
            return Driver(machine) if name in ("libcuda.so.1", "nvcuda.dll") else super().__new__(cls)

    patch.setattr(ctypes, "CDLL", PatchedCdll)
