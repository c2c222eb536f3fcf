"""Loading of external weights into a network, and verification of its output against a reference output."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from forgedeploy import models
from forgedeploy.errors import ArtefactError, UsageError
from forgedeploy.images.lazy_image import open_lazy_image
from forgedeploy.metadata import Preprocessing
from forgedeploy.runtime.golden import GoldenSamples
from forgedeploy.utils.files import StrPath

ReferenceData = StrPath | np.ndarray | Tensor

_DERIVED_BUFFER_SUFFIXES = ("relative_position_index", "attn_mask", "attn.index", "attn.mask", "n_averaged")
"""Buffers that other implementations store and that this one does not load."""
_MAX_LISTED_NAMES = 12
_TENSOR_INPUT_TOLERANCE, _IMAGE_INPUT_TOLERANCE = 0.02, 0.2
"""The maximum logit error as a fraction of the logits' standard deviation.

An image has the larger tolerance because the original code may resize it differently.
"""


def list_top_level_modules(model: str) -> set[str]:
    """Return the names of the direct child modules of the preset `model`."""
    with torch.device("meta"):
        return {name for name, _ in models.create(model).named_children()}


def load_into_network(model: str, weights: Mapping[str, Tensor], architecture: Mapping[str, Any]) -> models.Network:
    """Return the network `model` in evaluation mode with `weights` loaded, or raise `ArtefactError` if they mismatch.

    The configuration is inferred from the tensor shapes; `architecture` overrides and completes it.
    """
    weights = {name: value for name, value in weights.items() if not name.endswith(_DERIVED_BUFFER_SUFFIXES)}
    for name, value in weights.items():
        _require_values(f"Tensor {name}", value)
    shapes = {name: tuple(value.shape) for name, value in weights.items()}
    with torch.device("meta"):
        try:
            inferred_config = models.get_network_class(model).infer_config(shapes)
        except (LookupError, ValueError):  # Fall back to the preset, against which the mismatches are reported.
            inferred_config = {}
        network = models.create(model, **inferred_config | dict(architecture))
    expected = network.state_dict()
    weights = {name: torch.tensor(0) for name in expected if name.endswith("num_batches_tracked")} | weights
    mismatches = {
        "Missing": [name for name in expected if name not in weights],
        "Unexpected": [name for name in weights if name not in expected],
        "Shape mismatch": [
            f"{name} is {list(weights[name].shape)}, not {list(value.shape)}"
            for name, value in expected.items()
            if name in weights and weights[name].shape != value.shape
        ],
    }
    if lines := [_format_name_list(title, names) for title, names in mismatches.items() if names]:
        remedy = "Check --model, and map the tensor names with --rename OLD=NEW or --names FILE."
        raise ArtefactError("\n".join([f"The weights do not match {model}.", *lines, remedy]))
    state_dict = {name: _convert_weight(name, weights[name], value.dtype) for name, value in expected.items()}
    if non_finite := [name for name, value in state_dict.items() if not value.isfinite().all()]:
        raise ArtefactError(f"Tensor {non_finite[0]} contains NaN or infinity. Import an earlier checkpoint.")
    network.load_state_dict(state_dict, assign=True)
    return network.eval()


def _require_values(description: str, tensor: Tensor) -> None:
    """Raise `ArtefactError`, starting with `description`, unless `tensor` has values and a rectangular shape."""
    if tensor.is_meta or nn.parameter.is_lazy(tensor):
        raise ArtefactError(
            f"{description} has no values: it is on the meta device or uninitialized. "
            "Save it from a model whose weights are loaded and not offloaded."
        )
    if tensor.is_nested:
        raise ArtefactError(f"{description} is a nested tensor. Save it as a regular tensor.")


def _convert_weight(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a dense CPU copy of `tensor` in `dtype`, or raise `ArtefactError` if the cast would change its meaning."""
    if tensor.is_complex() or tensor.is_quantized or (dtype.is_floating_point and not tensor.is_floating_point()):
        raise ArtefactError(
            f"Tensor {name} is {tensor.dtype}, not floating-point. Import the weights from before quantization."
        )
    return tensor.detach().to_dense().to("cpu", dtype, copy=True)


def check_convolution_settings(source: nn.Module, weights: Mapping[str, Tensor], network: nn.Module) -> None:
    """Raise `ArtefactError` if a convolution in `source` has other settings than the one in `network` that it became.

    `weights` holds the parameters of `source` under the names of `network`. A state dict does not record the settings.
    """
    source_layers = {layer.weight: layer for layer in source.modules() if isinstance(layer, nn.Conv2d)}
    for name, layer in network.named_modules():
        if isinstance(layer, nn.Conv2d) and (source_layer := source_layers.get(weights[f"{name}.weight"])):
            for setting in ("stride", "dilation", "padding", "padding_mode"):
                actual, expected = getattr(source_layer, setting), getattr(layer, setting)
                if actual != expected and actual not in ("same", "valid"):
                    raise ArtefactError(
                        f"Layer {name} has {setting}={actual!r}, but {type(network).__name__} has {expected!r}. "
                        "If the module computes the same output anyway, pass check_input and check_output."
                    )


def _format_name_list(title: str, names: Sequence[str]) -> str:
    return f"{title} ({len(names)}): {', '.join(names[:_MAX_LISTED_NAMES])}{', …' * (len(names) > _MAX_LISTED_NAMES)}"


def _load_array(reference: ReferenceData) -> np.ndarray:
    """Return `reference`, which is a tensor, an array or the path of a .npy file, as a float32 array."""
    if isinstance(reference, Tensor):
        _require_values("check_input or check_output", reference)
        return reference.detach().to_dense().float().cpu().numpy()
    try:
        return np.asarray(reference if isinstance(reference, np.ndarray) else np.load(reference), np.float32)
    except (ValueError, TypeError, EOFError):
        raise UsageError(f"{reference} is not a numeric array. Write it with numpy.save.") from None


@torch.no_grad()
def check_output_error(
    network: models.Network,
    preprocessing: Preprocessing,
    reference_input: ReferenceData,
    reference_output: ReferenceData,
) -> float:
    """Return the relative error of `network` against `reference_output`, or raise if it exceeds the tolerance.

    `reference_input` is an image file, or the tensor that the original network received. `reference_output` holds
    either probabilities or logits.
    """
    size = preprocessing.size
    if (
        is_image := not isinstance(reference_input, np.ndarray | Tensor)
        and Path(reference_input).suffix.lower() != ".npy"
    ):
        with open_lazy_image(reference_input) as image:
            x = models.normalize_input(torch.tensor(image.get_network_input(preprocessing)[None]), preprocessing)
    elif (x := torch.tensor(_load_array(reference_input))).shape[-3:] != (3, size, size):
        raise UsageError(
            f"--check-input has shape {list(x.shape)}, expected [batch, 3, {size}, {size}]. Check it and --size."
        )
    actual, expected = network(x.reshape(-1, 3, size, size))[:, 0].sigmoid().numpy(), _load_array(reference_output)
    if expected.size != actual.size:
        raise UsageError(
            f"--check-output has shape {list(expected.shape)}, expected [{len(actual)}, 1, {size}, {size}]. "
            "Pass the probability or logit map."
        )
    expected = expected.reshape(actual.shape)
    expected_sigmoid = torch.tensor(expected).sigmoid().numpy()
    error = min(
        float(GoldenSamples(actual, actual).compute_errors(candidate).diagonal().max())
        for candidate in (expected, expected_sigmoid)
    )
    if not error <= (tolerance := _IMAGE_INPUT_TOLERANCE if is_image else _TENSOR_INPUT_TOLERANCE):
        preprocessing_options = "--mean, --std, --channels, " * is_image
        raise ArtefactError(
            f"The imported network does not reproduce --check-output: the relative error is {error:.3g}, above the "
            f"tolerance of {tolerance}. Nothing was written. Check {preprocessing_options}--key, and the settings "
            "that cannot be inferred from the weights (--set)."
        )
    return error
