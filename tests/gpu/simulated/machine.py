"""The state of the simulated machine: memory, streams, recorded API violations and injected faults."""

import ctypes
import itertools
import random
import threading
from collections import Counter, deque
from dataclasses import dataclass, field

import numpy as np

SM_VERSIONS = {
    "GTX 1080": 61,
    "T4": 75,
    "A100": 80,
    "A10": 86,
    "Orin": 87,
    "RTX 4090": 89,
    "L4": 89,
    "H100": 90,
    "B200": 100,
    "RTX 5090": 120,
}
SENTINEL_BYTE = 0xFE
"""Fills new and freed memory. As a float it is large but finite, unlike the NaN that forgedeploy fills outputs with."""


class ApiViolation(BaseException):
    """A violation of an API contract. It is not an Exception, so forgedeploy cannot handle it as a runtime error."""


@dataclass(eq=False)
class MemoryBlock:
    """An allocation of device memory or pinned memory."""

    address: int
    size: int
    device: int | None
    """The device index, or None for pinned CPU memory."""
    backing: np.ndarray
    context_ids: set = field(default_factory=set)
    """The execution contexts that are bound to this block."""
    freed: bool = False


@dataclass(eq=False)
class WorkItem:
    """An operation that is queued on a stream."""

    run: object
    written_blocks: tuple = ()
    """The blocks that no other stream may use until this operation has run."""


@dataclass(eq=False)
class StreamState:
    """The state of a CUDA stream."""

    device: int
    pending: deque = field(default_factory=deque)
    captured: list | None = None
    captured_context_ids: set = field(default_factory=set)
    """The contexts that the capture in progress depends on."""
    engine_ids: set = field(default_factory=set)


def map_memory(address, size):
    """Return a uint8 array that aliases `size` bytes at `address`."""
    return np.frombuffer((ctypes.c_char * size).from_address(address), np.uint8)


class Machine:
    """The state that all test doubles of one simulation share."""

    def __init__(self, gpu_names, driver_version, seed):
        self.gpus = [(f"Simulated {name}", SM_VERSIONS[name]) for name in gpu_names]
        self.driver_version, self.random, self.lock = driver_version, random.Random(seed), threading.RLock()
        self.blocks, self.streams, self.graphs = [], {}, {}
        self.live_objects = set()
        """The (class name, ID) of each TensorRT object that has not been released."""
        self.violations, self.counts, self.faults = [], Counter(), {}
        self.capacity_bytes, self.peak_bytes = 8 << 30, 0
        self.id_counter, self._thread_state = itertools.count(1), threading.local()
        self._freed_blocks = deque(maxlen=64)

    def require(self, condition, message):
        """Record `message` and raise ApiViolation if `condition` is false."""
        if not condition:
            self.violations.append(message)
            raise ApiViolation(message)

    def check_without_raising(self, condition, message):
        """Record `message` if `condition` is false, without raising. Destructors use this instead of `require`."""
        if not condition:
            self.violations.append(message)

    def inject_fault(self, fault, **context):
        """Return the setting of `fault`, and count it if it is truthy.

        `faults` maps a fault name to True, or to a function that is called with `context`.
        """
        setting = self.faults.get(fault, False)
        if outcome := setting(**context) if callable(setting) else setting:
            self.counts[fault] += 1
        return outcome

    @property
    def device(self):
        return getattr(self._thread_state, "device", 0)

    @device.setter
    def device(self, index):
        self._thread_state.device = index

    def require_no_capture(self, operation):
        """Raise ApiViolation for `operation` if this thread is capturing a CUDA graph."""
        self.require(not getattr(self._thread_state, "capturing", False), f"{operation} during a capture")

    @property
    def used_bytes(self):
        return sum(block.size for block in self.blocks if block.device is not None)

    def allocate(self, size, device):
        """Return a 256-byte aligned block of `size` bytes on `device`, filled with SENTINEL_BYTE."""
        self.require_no_capture("an allocation")
        backing = np.full(size + 256, SENTINEL_BYTE, np.uint8)
        self.blocks.append(
            block := MemoryBlock(backing.ctypes.data + -backing.ctypes.data % 256, size, device, backing)
        )
        self.peak_bytes = max(self.peak_bytes, self.used_bytes)
        return block

    def free(self, block):
        """Free `block`, which no context or pending work may be using."""
        self.require(not block.context_ids, "memory was freed before a context that uses it")
        in_use = any(
            block in work.written_blocks for stream_state in self.streams.values() for work in stream_state.pending
        )
        self.require(not in_use, "memory was freed with work in flight")
        self.blocks.remove(block)
        block.freed, block.backing[:] = True, SENTINEL_BYTE
        self._freed_blocks.append(block)  # A dangling pointer then reads SENTINEL_BYTE instead of crashing.

    def find_block(self, address, size):
        """Return the allocated block that contains `size` bytes at `address`."""
        match = next(
            (block for block in self.blocks if block.address <= address <= block.address + block.size - size), None
        )
        self.require(match, "an access is out of bounds or to freed memory")
        return match

    def get_stream(self, handle):
        """Return the state of the stream `handle`, which must belong to this thread's device."""
        self.require(int(handle) in self.streams, f"stream {int(handle)} does not exist")
        self.require(
            self.streams[int(handle)].device == self.device, "the stream belongs to another device than the thread's"
        )
        return self.streams[int(handle)]

    def create_stream(self, device):
        self.streams[handle := next(self.id_counter)] = StreamState(device)
        return handle

    def submit(self, handle, work):
        """Queue `work` on the stream `handle`, or record it if that stream is being captured."""
        with self.lock:
            if (stream_state := self.get_stream(handle)).captured is not None:
                stream_state.captured.append(work)
                return
            self.require(not any(block.freed for block in work.written_blocks), "work was submitted on freed memory")
            other_work = (
                item
                for other_stream in self.streams.values()
                if other_stream is not stream_state
                for item in other_stream.pending
            )
            self.require(
                all(set(item.written_blocks).isdisjoint(work.written_blocks) for item in other_work),
                "a buffer is in use on two streams",
            )
            stream_state.pending.append(work)

    def synchronize(self, handle):
        """Run the pending work of the stream `handle`, randomly interleaved with that of the other streams.

        Queued work runs only here.
        """
        with self.lock:
            self.require_no_capture("a synchronization")
            stream_state = self.get_stream(handle)
            while stream_state.pending:
                self.random.choice([other for other in self.streams.values() if other.pending]).pending.popleft().run()

    def begin_capture(self, handle):
        self.get_stream(handle).captured, self.get_stream(handle).captured_context_ids, self._thread_state.capturing = (
            [],
            set(),
            True,
        )

    def end_capture(self, handle):
        """End the capture on the stream `handle` and return the handle of the captured graph."""
        stream_state, self._thread_state.capturing = self.get_stream(handle), False
        graph, stream_state.captured = self.create_graph(stream_state.captured, stream_state.captured_context_ids), None
        return graph

    def create_graph(self, work_items, captured_context_ids):
        self.graphs[handle := next(self.id_counter)] = work_items, captured_context_ids
        return handle

    def replay(self, graph, stream):
        """Submit the work items of `graph` to `stream`."""
        self.require(graph in self.graphs, f"graph {graph} does not exist")
        work_items, captured_context_ids = self.graphs[graph]
        self.require(captured_context_ids <= self.live_objects, "a graph outlived its context")
        self.counts["replay"] += 1
        for work in () if self.inject_fault("replay does nothing") else work_items:
            self.submit(stream, work)

    def count_leaks(self):
        """Return the number of unreleased resources by type, omitting the types that have none."""
        unpooled_streams = [
            stream_state for stream_state in self.streams.values() if not getattr(stream_state, "pooled", False)
        ]
        resources = {
            "memory": self.blocks,
            "streams": unpooled_streams,
            "graphs": self.graphs,
            "objects": self.live_objects,
        }
        return {resource_type: len(items) for resource_type, items in resources.items() if items}
