"""Pruning of DFST-UNet's attention branches and MLP hidden units. Stage widths and head counts are unchanged."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from forgedeploy.graph.execute import generate_random_signs
from forgedeploy.models.dfst_unet import DfstUnet, Hafm
from forgedeploy.models.swin import SwinBlock

UNIT_GROUP_SIZE = 32
"""Hidden units are pruned in groups of this size, which keeps the widths aligned for tensor cores."""
_GELU_COST, _WINDOW_ATTENTION_COST, _NORM_COST = 100, 900, 100
"""The CPU cost of each operation per token channel, in linear-layer MACs."""
_OVERHEAD_FRACTION = 0.12
"""The fraction of an unpruned network's latency that is spent outside its Swin blocks."""
_LOSSLESS_TOLERANCE = 0.002
_MIN_KEY_GRID_SIZE = 7

Predict = Callable[[nn.Module, Tensor], Tensor]


@dataclass(frozen=True)
class _PruningUnit:
    """An attention branch, or a group of an MLP's hidden units, that is pruned as a whole."""

    branch: str
    importance: float
    saving: np.ndarray
    """The [time, parameter count] that pruning it saves, as fractions of the baseline cost."""


def _get_swin_blocks(network: DfstUnet) -> dict[str, SwinBlock]:
    return {name: module for name, module in network.named_modules() if isinstance(module, SwinBlock)}


def _compute_branch_costs(network: DfstUnet) -> dict[str, np.ndarray]:
    """Return the [time, parameter count] of each attention branch and of one hidden unit of each MLP, by name."""
    costs = {}
    for name, block in _get_swin_blocks(network).items():
        token_count, width = block.resolution**2, block.width
        if block.attn:
            costs[f"{name}.attn"] = np.array(
                [token_count * width * (4 * width + _WINDOW_ATTENTION_COST + _NORM_COST), 4 * width**2], float
            )
        if block.mlp:
            costs[f"{name}.mlp"] = np.array([token_count * (2 * width + _GELU_COST), 2 * width], float)
    return costs


class CostModel:
    """The time and size of a network relative to the baseline `network`.

    Time is estimated instead of measured, so that pruning does not depend on the machine's load.
    """

    def __init__(self, network: DfstUnet) -> None:
        self._overhead_time = 0.0
        self._overhead_time = self._estimate_cost(network)[0] * _OVERHEAD_FRACTION / (1 - _OVERHEAD_FRACTION)
        self.baseline_cost = self._estimate_cost(network)

    def _estimate_cost(self, network: DfstUnet) -> np.ndarray:
        blocks = _get_swin_blocks(network)
        hidden_widths = {f"{name}.mlp": block.mlp.fc1.out_features for name, block in blocks.items() if block.mlp}
        time = self._overhead_time + sum(
            cost[0] * hidden_widths.get(name, 1) for name, cost in _compute_branch_costs(network).items()
        )
        return np.array([time, sum(value.numel() for value in network.parameters())], float)

    def compute_cost_ratios(self, network: DfstUnet) -> np.ndarray:
        """Return the [time, parameter count] of `network` as fractions of the baseline's."""
        return np.asarray(self._estimate_cost(network) / self.baseline_cost)


@torch.no_grad()
def reduce_keys(network: DfstUnet, predict: Predict, input_batch: Tensor, lossless_only: bool) -> None:
    """Pool the keys of each high-resolution HAFM in `network`, in place.

    A HAFM gets a single key if the probabilities for `input_batch` then stay within `_LOSSLESS_TOLERANCE`. Otherwise it
    gets a coarse grid, or is left unchanged if `lossless_only` is set.
    """
    expected, grid_sizes = predict(network, input_batch).sigmoid(), []
    for fusion in (module for module in network.fuse if isinstance(module, Hafm)):
        if (original_grid_size := fusion.keys) > 2 * _MIN_KEY_GRID_SIZE:
            fusion.keys = 1
            if (predict(network, input_batch).sigmoid() - expected).abs().mean() > _LOSSLESS_TOLERANCE:
                coarse_grid_size = min(
                    grid_size
                    for grid_size in range(_MIN_KEY_GRID_SIZE, original_grid_size + 1)
                    if fusion.resolution % grid_size == 0
                )
                fusion.keys = original_grid_size if lossless_only else coarse_grid_size
        grid_sizes.append(fusion.keys % fusion.resolution)
    network.config = replace(network.config, keys=tuple(grid_sizes))


def _estimate_importances(
    network: DfstUnet, predict: Predict, batches: Iterable[Tensor]
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Return the importance of each branch or hidden unit on `batches`, and each hidden unit's mean activation.

    Importance is the squared first-order change in the probabilities on removal. A pruned unit's mean is folded into
    the next bias, so only its deviation from the mean counts.
    """
    importances: dict[str, Tensor] = defaultdict(lambda: torch.zeros(()))
    batch_means: dict[str, list[Tensor]] = defaultdict(list)

    def track_activation(name: str, activation: Tensor) -> None:
        removed_signal = activation.detach().float()
        if name.endswith("mlp"):
            batch_means[name].append(removed_signal.mean((0, 1, 2)))
            removed_signal = removed_signal - batch_means[name][-1]

        def accumulate_importance(gradient: Tensor) -> None:
            output_change = (gradient * removed_signal).sum((1, 2) if name.endswith("mlp") else (1, 2, 3))
            importances[name] = importances[name] + output_change.square().sum(0)

        activation.register_hook(accumulate_importance)

    generator = torch.Generator().manual_seed(0)
    with ExitStack() as hooks:
        for name, block in _get_swin_blocks(network).items():
            if block.attn:
                hooks.enter_context(
                    block.attn.register_forward_hook(partial(_track_output, track_activation, f"{name}.attn"))
                )
            if block.mlp:
                hooks.enter_context(
                    block.mlp.fc2.register_forward_pre_hook(partial(_track_input, track_activation, f"{name}.mlp"))
                )
        for input_batch in batches:
            probability = predict(network.eval().requires_grad_(True), input_batch)[:, 0].sigmoid()
            (probability * generate_random_signs(probability, generator)).sum().backward()
    network.zero_grad()
    return importances, {name: torch.stack(means).mean(0) for name, means in batch_means.items()}


def _track_output(
    callback: Callable[[str, Tensor], None], name: str, _module: object, _inputs: object, output: Tensor
) -> None:
    callback(name, output)


def _track_input(callback: Callable[[str, Tensor], None], name: str, _module: object, inputs: tuple[Tensor]) -> None:
    callback(name, inputs[0])


def prune(
    network: DfstUnet, cost_model: CostModel, target_ratios: np.ndarray, predict: Predict, batches: Iterable[Tensor]
) -> None:
    """Prune `network` in place until its [time, parameter count] ratios in `cost_model` reach `target_ratios`.

    Units are removed greedily, lowest importance per saving first. Importance is estimated on `batches`.
    """
    if ((excess := cost_model.compute_cost_ratios(network) - target_ratios) <= 0).all():
        return
    importances, means = _estimate_importances(network, predict, batches)
    candidates = []
    for name, cost in _compute_branch_costs(network).items():
        groups = importances[name].reshape(-1).sort().values.split(UNIT_GROUP_SIZE)
        candidates += [
            _PruningUnit(name, float(group.sum()), len(group) * cost / cost_model.baseline_cost) for group in groups
        ]
    pruned_counts: dict[str, int] = defaultdict(int)
    while candidates and (excess > 0).any():
        remaining_excess = excess.clip(min=0)
        candidates.remove(
            selected := min(
                candidates, key=lambda candidate: candidate.importance / (candidate.saving @ remaining_excess)
            )
        )
        pruned_counts[selected.branch], excess = (
            pruned_counts[selected.branch] + UNIT_GROUP_SIZE,
            excess - selected.saving,
        )
    remaining_widths = {
        name: _prune_branch(network, name, importances[name], means.get(name), pruned_count)
        for name, pruned_count in pruned_counts.items()
    }
    network.config = replace(network.config, narrowed=network.config.narrowed | remaining_widths)


@torch.no_grad()
def _prune_branch(network: DfstUnet, name: str, importance: Tensor, mean: Tensor | None, pruned_count: int) -> int:
    """Remove the `pruned_count` least important units of the branch `name`, and return its remaining unit count."""
    block_name, _, branch = name.rpartition(".")
    block, order = _get_swin_blocks(network)[block_name], importance.reshape(-1).argsort()
    original_mlp, pruned_indices, retained_indices = block.mlp, order[:pruned_count], order[pruned_count:].sort().values
    block.resize_branch(branch, len(retained_indices))
    if branch == "mlp" and original_mlp and block.mlp and mean is not None:
        weights = {
            "fc1.weight": original_mlp.fc1.weight[retained_indices],
            "fc1.bias": original_mlp.fc1.bias[retained_indices],
            "fc2.weight": original_mlp.fc2.weight[:, retained_indices],
            "fc2.bias": original_mlp.fc2.bias + original_mlp.fc2.weight[:, pruned_indices] @ mean[pruned_indices],
        }
        block.mlp.load_state_dict(weights, assign=True)
    return len(retained_indices)
