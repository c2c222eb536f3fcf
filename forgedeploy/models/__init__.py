"""The networks in plain PyTorch, which are the reference for every exported form."""

from typing import Any

from torch import Tensor

from forgedeploy.metadata import Preprocessing
from forgedeploy.models import dfst_unet, fltnet
from forgedeploy.models.network import Network
from forgedeploy.utils.concurrency import limit_torch_threads
from forgedeploy.utils.validation import apply_overrides, make_unknown_name_error

NETWORKS: list[type[Network]] = [
    dfst_unet.DfstUnet,
    fltnet.FltNet,
]


def list_presets() -> dict[str, type[Network]]:
    """Return the network class of each preset, by model name."""
    return {name: network_class for network_class in NETWORKS for name in network_class.presets}


def get_network_class(name: str) -> type[Network]:
    """Return the network class of the preset `name`, or raise `UsageError` if it is unknown."""
    if name not in list_presets():
        raise make_unknown_name_error("model", name, list_presets())
    return list_presets()[name]


def configure(name: str, **architecture: Any) -> Any:
    """Return the configuration of the preset `name` with the `architecture` overrides applied."""
    return apply_overrides(get_network_class(name).presets[name], architecture, "architecture key")


def create(name: str, **architecture: Any) -> Network:
    """Return the network `name` with random weights. `architecture` overrides fields of the preset's configuration."""
    limit_torch_threads()  # Every network is created here, before PyTorch computes anything.
    return get_network_class(name)(configure(name, **architecture))


def normalize_input(input_batch: Tensor, preprocessing: Preprocessing) -> Tensor:
    """Convert uint8 `input_batch` [batch, size, size, 3] to normalized float32 [batch, 3, size, size]."""
    x = (input_batch.flip(-1) if preprocessing.channels == "bgr" else input_batch).float() / 255
    return ((x - x.new_tensor(preprocessing.mean)) / x.new_tensor(preprocessing.std)).permute(0, 3, 1, 2)


def predict(network: Network, input_batch: Tensor, preprocessing: Preprocessing) -> Tensor:
    """Return the probabilities [batch, size, size] of `network` for uint8 `input_batch` [batch, size, size, 3]."""
    return network(normalize_input(input_batch, preprocessing))[:, 0].float().sigmoid()
