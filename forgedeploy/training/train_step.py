"""The optimization step: gradient accumulation, mixed precision, gradient clipping and weight averaging."""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from forgedeploy import hardware, models
from forgedeploy.errors import TrainingError
from forgedeploy.metadata import Preprocessing
from forgedeploy.training.distillation import Teacher, capture_features
from forgedeploy.training.distributed import DistributedContext
from forgedeploy.training.losses import compute_total_loss
from forgedeploy.training.recipe import Recipe
from forgedeploy.utils.validation import make_unknown_name_error

_CPU_MICRO_BATCH_SIZE = 8  # A larger micro-batch is no faster on a CPU, and 48 images would need 15 GB.
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def get_lr_multiplier(recipe: Recipe, step: int, total_steps: int, steps_per_epoch: int) -> float:
    """Return the learning rate multiplier at `step`.

    A linear warm-up over at most a tenth of `total_steps` is followed by a cosine decay to `recipe.final_rate`.
    """
    warmup_steps = min(round(recipe.warmup_epochs * steps_per_epoch), total_steps // 10)
    if step < warmup_steps:
        return (step + 1) / warmup_steps
    cosine = (1 + math.cos(math.pi * (step - warmup_steps) / max(1, total_steps - warmup_steps - 1))) / 2
    return recipe.final_rate + (1 - recipe.final_rate) * cosine


def _resolve_precision(recipe: Recipe, device: torch.device) -> str:
    if recipe.precision != "auto":
        return recipe.precision
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return "bf16" if hardware.has_cpu_bf16() else "fp32"


def create_autocast(recipe: Recipe, device: torch.device) -> torch.autocast:
    """Return the autocast context for `recipe.precision` on `device`. It is disabled for FP32."""
    precision = _resolve_precision(recipe, device)
    return torch.autocast(device.type, _DTYPES[precision], enabled=precision != "fp32")


def _create_parameter_groups(network: nn.Module, recipe: Recipe) -> list[dict[str, object]]:
    """Return the optimizer's parameter groups for `network`.

    The longest matching prefix in `recipe.rate_factors` scales a parameter's learning rate; a factor of 0 freezes it.
    """
    layer_names = {name for name, _ in network.named_modules()} | {name for name, _ in network.named_parameters()}
    for prefix in recipe.rate_factors.keys() - layer_names:
        raise make_unknown_name_error("layer in rate_factors", prefix, layer_names)
    groups = defaultdict(list)
    for name, parameter in network.named_parameters():
        prefix = max((key for key in recipe.rate_factors if f"{name}.".startswith(f"{key}.")), key=len, default="")
        factor = recipe.rate_factors.get(prefix, 1.0)
        parameter.requires_grad_(factor > 0)
        if factor:
            groups[factor, parameter.ndim > 1 and "position" not in name].append(parameter)
    return [
        {"params": parameters, "factor": factor, "weight_decay": recipe.weight_decay * has_weight_decay}
        for (factor, has_weight_decay), parameters in groups.items()
    ]


class TrainStep:
    """Trains a network batch by batch, and owns its optimizer, gradient scaler and exponential moving average (EMA)."""

    def __init__(
        self,
        network: models.Network,
        preprocessing: Preprocessing,
        recipe: Recipe,
        distributed: DistributedContext,
        teacher: Teacher | None = None,
    ) -> None:
        self._teacher = teacher
        self._recipe, self._preprocessing, self._distributed = recipe, preprocessing, distributed
        distributed.synchronize_batch_norm(network)
        self._network = network.to(distributed.device)
        self._optimizer = torch.optim.AdamW(_create_parameter_groups(network, recipe), fused=True)
        self._ddp_network = DistributedDataParallel(network) if distributed.world_size > 1 else None
        self.precision = _resolve_precision(recipe, distributed.device)
        self._scaler = torch.GradScaler(distributed.device.type, enabled=self.precision == "fp16")
        self._ema_network = (
            AveragedModel(network, multi_avg_fn=self._update_ema, use_buffers=True) if recipe.average else None
        )
        self.eval_network: models.Network = (
            cast(models.Network, self._ema_network.module) if self._ema_network else network
        )
        """The network to validate and save: the EMA network if `recipe.average` is set, otherwise `network`."""

    def step(self, batch: Sequence[Tensor], step: int, lr_multiplier: float) -> float:
        """Run one optimizer step on `batch`, this process's shard of the global batch, and return the global loss.

        `step` is the zero-based step index, and `lr_multiplier` scales `recipe.learning_rate`.
        """
        recipe, distributed, batch_size = self._recipe, self._distributed, len(batch[0])
        torch.manual_seed(hash((recipe.seed, step, distributed.rank)))
        self._network.train()
        micro_batch_count = recipe.accumulate or (
            math.ceil(batch_size / _CPU_MICRO_BATCH_SIZE) if distributed.device.type == "cpu" else 1
        )
        micro_batches = list(zip(*(tensor.chunk(micro_batch_count) for tensor in batch), strict=True))
        total_loss = torch.zeros((), device=distributed.device)
        for micro_step, micro_batch in enumerate(micro_batches, 1):
            with (
                self._ddp_network.no_sync() if self._ddp_network and micro_step < len(micro_batches) else nullcontext()
            ):
                loss = self._compute_loss(*micro_batch) * len(micro_batch[0]) / batch_size
                self._scaler.scale(loss).backward()
            total_loss += loss.detach() / distributed.world_size
        self._scaler.unscale_(self._optimizer)
        parameters = list(self._network.parameters())
        gradient_norm = nn.utils.get_total_norm(
            [parameter.grad for parameter in parameters if parameter.grad is not None], foreach=True
        )
        loss_value = distributed.all_reduce_sum(total_loss)
        # In FP16, occasional gradient overflows are expected, and the scaler skips those steps.
        if not math.isfinite(loss_value) or not (self._scaler.is_enabled() or gradient_norm.isfinite()):
            raise TrainingError(
                f"The loss or its gradient is not finite at step {step + 1}. Previously saved files are intact. "
                f'Lower learning_rate from {recipe.learning_rate}, or set precision = "fp32", and start a new run.'
            )
        if recipe.clip:
            nn.utils.clip_grads_with_norm_(parameters, recipe.clip, gradient_norm)
        for group in self._optimizer.param_groups:
            group["lr"] = recipe.learning_rate * group["factor"] * lr_multiplier
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        if self._ema_network:
            self._ema_network.n_averaged.fill_(step + 1)
            self._ema_network.update_parameters(self._network)
        return loss_value

    def _compute_loss(self, images: Tensor, masks: Tensor, is_mask_known: Tensor) -> Tensor:
        device = self._distributed.device
        x = models.normalize_input(images.to(device, non_blocking=True), self._preprocessing)
        with create_autocast(self._recipe, device), capture_features(self._network) as features:
            logits = (self._ddp_network or self._network)(x).float()
            distillation_loss = self._teacher.compute_loss(x, logits, features) if self._teacher else 0
        target = masks.to(device, non_blocking=True)[:, None] / 255
        return distillation_loss + compute_total_loss(logits, target, is_mask_known.to(device), self._recipe)

    def _update_ema(self, ema_tensors: Any, current_tensors: Any, update_count: Any) -> None:
        """Update `ema_tensors`, with a lower decay while `update_count` is small. Integer index buffers are skipped."""
        if ema_tensors[0].is_floating_point():
            get_ema_multi_avg_fn(min(self._recipe.average, int(update_count) / (int(update_count) + 9)))(
                ema_tensors, current_tensors, update_count
            )

    def _get_stateful_modules(self) -> dict[str, nn.Module]:
        return {"network": self._network} | ({"average": self.eval_network} if self._recipe.average else {})

    def get_state(self) -> dict[str, Tensor]:
        """Return all state that the next step depends on, as a flat dict of CPU tensors."""
        state = {
            f"{prefix}/{key}": value
            for prefix, module in self._get_stateful_modules().items()
            for key, value in module.state_dict().items()
        }
        for index, moments in self._optimizer.state_dict()["state"].items():
            state |= {f"{index}/{key}": value for key, value in moments.items()}
        state |= {f"scaler/{key}": torch.tensor(value) for key, value in self._scaler.state_dict().items()}
        return {key: value.cpu().contiguous() for key, value in state.items()}

    def load_state(self, state: dict[str, Tensor]) -> None:
        """Restore the network, EMA, scaler and optimizer from a `state` that `get_state` returned."""
        state_by_prefix: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for name, value in state.items():
            prefix, key = name.split("/")
            state_by_prefix[prefix][key] = value.clone()
        for prefix, module in self._get_stateful_modules().items():
            module.load_state_dict(state_by_prefix.pop(prefix))
        self._scaler.load_state_dict({key: value.item() for key, value in state_by_prefix.pop("scaler", {}).items()})
        moments = {int(index): values for index, values in state_by_prefix.items()}
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": moments})
