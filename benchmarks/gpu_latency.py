"""Verify and time one model at one batch size on the GPU, on every backend and baseline.

python -m benchmarks.gpu_latency MODEL BATCH_SIZE

MODEL is `starter`, or a preset, which gets random weights. Each line that starts with RESULT holds the results so far
as JSON, so that a process that is killed or crashes loses none of them.
"""

import argparse
import copy
import json
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import forgedeploy
from benchmarks.gpu_results import COMPILE_MODES, RESULT_PREFIX, CandidateResults, list_failures
from forgedeploy.benchmarking.timer import measure_median_ms
from forgedeploy.errors import InvalidOutputError
from forgedeploy.graph.lower import lower
from forgedeploy.graph.precision import find_overflow_risks
from forgedeploy.graph.rewrites import optimize_graph
from forgedeploy.metadata import STARTER_NAME
from forgedeploy.models.checkpoint import Checkpoint
from forgedeploy.models.dfst_unet import DfstUnet
from forgedeploy.runtime import backend_selection
from forgedeploy.runtime.backends.base import LoadOptions
from forgedeploy.runtime.backends.pytorch import TorchBackend
from forgedeploy.runtime.golden import SAMPLE_COUNT, GoldenSamples, Infer
from forgedeploy.runtime.precisions import PRECISIONS

_EXPORT_MODULES = "onnx", "cv2", "filelock"


class Candidate(NamedTuple):
    """A backend or baseline. `create` returns its inference function, and is not called if it is unavailable."""

    name: str
    create: Callable[[], Infer]
    is_baseline: bool = False
    unavailable_reason: str | None = None


class _Fp32Wrapper(torch.nn.Module):
    def __init__(self, inner: torch.nn.Module) -> None:
        super().__init__()
        self.inner = inner.float()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.inner(x.float()).half()


def load_checkpoint(model: str) -> Checkpoint:
    """Return the starter, or the preset `model` with seeded random weights."""
    if model == STARTER_NAME:  # forgedeploy.loading needs the image libraries, which a bare checkout lacks.
        return Checkpoint.load(Path(forgedeploy.__file__).parent / "starter" / "starter.safetensors")
    torch.manual_seed(0)
    return Checkpoint.create_untrained(model)


def create_golden_samples(checkpoint: Checkpoint) -> GoldenSamples:
    """Return gradients with a pasted square of noise, and the FP32 outputs of `checkpoint` for them on the CPU."""
    size, generator = checkpoint.card.preprocessing.size, np.random.default_rng(0)
    start_colors, end_colors = generator.integers(256, size=(2, SAMPLE_COUNT, 1, 3))
    inputs = np.linspace(start_colors, end_colors, size, axis=1).repeat(size, 2).astype(np.uint8)
    for index, image in enumerate(inputs):
        square = slice(size * (index + 1) // 8, size * (index + 4) // 8)
        image[square, square] = generator.integers(256, size=image[square, square].shape)
    return GoldenSamples(inputs, TorchBackend(checkpoint.network, checkpoint.card.preprocessing).infer(inputs))


def create_torch_baseline(checkpoint: Checkpoint, batch_size: int, device: str, mode: str | None) -> Infer:
    """Return FP16 PyTorch inference on `device`, compiled in `mode`, or eager if that is None.

    It has pinned buffers and makes the same copies as the backends. The FFT stays in FP32, where it cannot overflow.
    """
    network, preprocessing = copy.deepcopy(checkpoint.network).to(device).half(), checkpoint.card.preprocessing
    if isinstance(network, DfstUnet):
        network.add_module("filter", _Fp32Wrapper(network.filter))
    mean, std = (torch.tensor(values, device=device) for values in (preprocessing.mean, preprocessing.std))
    shape, pin_memory = (batch_size, preprocessing.size, preprocessing.size), device == "cuda"
    inputs = torch.empty((*shape, 3), dtype=torch.uint8, pin_memory=pin_memory)
    outputs = torch.empty(shape, pin_memory=pin_memory)

    def forward(images: torch.Tensor) -> torch.Tensor:
        return network(((images / 255 - mean) / std).half().permute(0, 3, 1, 2))[:, 0].float().sigmoid()

    predict = torch.compile(forward, mode=mode, dynamic=False) if mode else forward

    @torch.no_grad()
    def infer(images: np.ndarray) -> np.ndarray:
        inputs.numpy()[:] = images
        return outputs.copy_(predict(inputs.to(device, non_blocking=True))).numpy().copy()

    return infer


def create_fused_backend(checkpoint: Checkpoint, range_inputs: np.ndarray) -> Infer:
    """Return `pytorch-fused` inference, with the nodes that could overflow FP16 on `range_inputs` in FP32."""
    from forgedeploy.runtime.backends.pytorch_fused import FusedTorchBackend

    graph = optimize_graph(lower(checkpoint.network, checkpoint.card.preprocessing))
    return FusedTorchBackend(graph, find_overflow_risks(graph, range_inputs)).infer


def create_engine(checkpoint: Checkpoint, batch_size: int, backend_name: str, plugins: bool) -> Infer:
    """Return inference on an FP16 bundle in exactly `backend_name`, so that a fallback is never timed instead."""
    from forgedeploy.export.exporter import Exporter
    from forgedeploy.export.tensorrt_engines import add_plan

    bundle = Exporter(checkpoint).create_bundle("fp16", profiles=[(batch_size,) * 3])
    if backend_name == "tensorrt":
        add_plan(bundle, plugins)
    candidate = next(backend_selection.list_candidates(backend_name, LoadOptions(bundle)))
    return backend_selection.start_backend(candidate, bundle).infer


def get_engine_unavailable_reason(backend_name: str, plugins: bool) -> str | None:
    """Return why `create_engine` cannot run `backend_name` on this machine, or None."""
    if missing_modules := [name for name in _EXPORT_MODULES if not backend_selection.is_installed(name)]:
        return f"exporting needs {', '.join(missing_modules)}; pip install ."
    if (reason := backend_selection.get_unavailable_reason(backend_name)) or not plugins:
        return reason
    from forgedeploy.runtime.trt_builder import get_plugin_unavailable_reason

    return get_plugin_unavailable_reason()


def list_candidates(checkpoint: Checkpoint, golden: GoldenSamples, batch_size: int) -> Iterator[Candidate]:
    """Yield the backends, then the baselines. The slowest to compile come last, so that a timeout loses the least."""
    torch_reason = backend_selection.get_unavailable_reason("pytorch-fused")
    yield Candidate("pytorch-fused", partial(create_fused_backend, checkpoint, golden.inputs[:1]), False, torch_reason)
    for backend_name, plugins in (("tensorrt", False), ("tensorrt", True), ("onnxruntime-cuda", False)):
        yield Candidate(
            backend_name + " with plugins" * plugins,
            partial(create_engine, checkpoint, batch_size, backend_name, plugins),
            unavailable_reason=get_engine_unavailable_reason(backend_name, plugins),
        )
    for mode in (None, *COMPILE_MODES):
        name = f"torch.compile, {mode}, FP16" if mode else "PyTorch eager, FP16"
        yield Candidate(name, partial(create_torch_baseline, checkpoint, batch_size, "cuda", mode), True, torch_reason)


def time_candidates(
    candidates: Sequence[Candidate], golden: GoldenSamples, batch_size: int
) -> Iterator[CandidateResults]:
    """Verify each of `candidates` against `golden` at `batch_size`, and yield all results after each change.

    Whenever a candidate passes, all that have passed are timed again, interleaved. An exception during that timing
    is not caught, so that it fails the process.
    """
    results: CandidateResults = {
        name: {"baseline": is_baseline}
        | ({"status": "unavailable", "reason": reason} if reason else {"status": "not finished"})
        for name, _, is_baseline, reason in candidates
    }
    indices = np.arange(batch_size) % SAMPLE_COUNT
    inputs, workloads = golden.inputs[indices], {}
    yield results
    for name, create, _, unavailable_reason in candidates:
        if unavailable_reason:
            continue
        result: dict[str, Any] = results[name]
        try:
            golden.check(infer := create(), batch_size, PRECISIONS["fp16"].golden_tolerance, name)
            result["max_error"] = float(np.abs(infer(inputs) - golden.expected[indices]).max())
        except InvalidOutputError as error:
            result |= {"status": "incorrect", "reason": str(error)}
        except Exception as error:  # A crash must not hide the results of the other candidates.
            traceback.print_exc()
            result |= {"status": "crashed", "reason": f"{type(error).__name__}: {error}"[:500]}
        else:
            workloads[name] = partial(infer, inputs)
            for timed_name, ms in measure_median_ms(workloads, rounds=3, seconds=0.1).items():
                results[timed_name] |= {"status": "passed", "ms": ms, "images_per_second": 1000 * batch_size / ms}
        yield results


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("batch_size", type=int)
    parser.add_argument("--compile-only", choices=COMPILE_MODES, help="Only fill torch.compile's caches for this mode.")
    arguments = parser.parse_args(argv)
    checkpoint, batch_size = load_checkpoint(arguments.model), arguments.batch_size
    if arguments.compile_only:
        size = checkpoint.card.preprocessing.size
        infer = create_torch_baseline(checkpoint, batch_size, "cuda", arguments.compile_only)
        infer(np.zeros((batch_size, size, size, 3), np.uint8))
        return
    golden = create_golden_samples(checkpoint)
    for results in time_candidates(list(list_candidates(checkpoint, golden, batch_size)), golden, batch_size):
        print(RESULT_PREFIX + json.dumps(results), flush=True)
    sys.exit("\n".join(list_failures(results)) or 0)


if __name__ == "__main__":
    main()
