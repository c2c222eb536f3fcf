"""The eager PyTorch backend, which is the reference for every other backend."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch

from forgedeploy import models
from forgedeploy.metadata import Preprocessing
from forgedeploy.runtime.backends.base import BackendCandidate, BlockingBackend, LoadOptions


class TorchBackend(BlockingBackend):
    """Runs the unoptimized network in FP32 on the device of its parameters."""

    name = "pytorch"
    precision = "fp32"

    def __init__(self, network: models.Network, preprocessing: Preprocessing) -> None:
        self._network, self._preprocessing = network.eval(), preprocessing
        self.device = str(next(network.parameters()).device)
        self.batch_size = 1 if self.device == "cpu" else 16

    @torch.inference_mode()
    def _run(self, inputs: np.ndarray) -> np.ndarray:
        batches = torch.tensor(inputs, device=self.device).split(self.batch_size)
        return torch.cat([models.predict(self._network, batch, self._preprocessing) for batch in batches]).cpu().numpy()

    def profile_layers(self, inputs: np.ndarray, run_count: int) -> dict[tuple[str, str], float]:
        """Return each module's self time (excluding its children) in milliseconds, summed over `run_count` runs."""
        layer_times: dict[tuple[str, str], float] = defaultdict(float)
        module_stack, previous_time = [("preparing", "")], time.perf_counter()

        def record_transition(entered_key: tuple[str, str] | None, *_: object) -> None:
            nonlocal previous_time
            now = time.perf_counter()
            layer_times[module_stack[-1]] += 1000 * (now - previous_time)
            previous_time = now
            module_stack.append(entered_key) if entered_key else module_stack.pop()

        with ExitStack() as hooks:
            for name, module in self._network.named_modules():
                key = name or "network", type(module).__name__
                hooks.enter_context(module.register_forward_pre_hook(partial(record_transition, key)))
                hooks.enter_context(module.register_forward_hook(partial(record_transition, None)))
            previous_time = time.perf_counter()
            for _ in range(run_count):
                self._run(inputs)
        return layer_times


def list_candidates(load_options: LoadOptions) -> Iterator[BackendCandidate]:
    """Yield the reference candidate if the model is a checkpoint."""
    if load_network := load_options.load_network:
        yield BackendCandidate(
            "the checkpoint",
            TorchBackend.name,
            lambda: TorchBackend(load_network(), load_options.bundle.card.preprocessing),
            is_reference=True,
        )
