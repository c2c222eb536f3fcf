"""Lowering: the conversion of a PyTorch network and its preprocessing to a graph."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from forgedeploy.errors import UsageError
from forgedeploy.graph.networks.dfst_unet import lower_dfst_unet
from forgedeploy.graph.networks.fltnet import lower_fltnet
from forgedeploy.graph.networks.layers import Lowering
from forgedeploy.graph.node import Node, sort_topologically
from forgedeploy.metadata import Preprocessing
from forgedeploy.models import Network
from forgedeploy.models.dfst_unet import DfstUnet
from forgedeploy.models.fltnet import FltNet

LOWERINGS: dict[type[Network], Callable[[Lowering, Node, Any], Node]] = {
    DfstUnet: lower_dfst_unet,
    FltNet: lower_fltnet,
}
"""For each network class, the function that appends its evaluation-mode `forward` to a node and returns the logits."""


@torch.no_grad()
def lower(network: Network, preprocessing: Preprocessing) -> Node:
    """Return `network` and `preprocessing` as a graph from uint8 [batch, size, size, 3] to probabilities.

    The output has the shape [batch, size, size]. Raise `UsageError` if the graph cannot represent `network` exactly.
    """
    if type(network) not in LOWERINGS:  # A subclass could override `forward`, so it needs its own entry.
        raise UsageError(f"{type(network).__name__} has no lowering. Add one to forgedeploy.graph.lower.LOWERINGS.")
    mean, std = (torch.tensor(values)[:, None, None] for values in (preprocessing.mean, preprocessing.std))
    x = Node("input", "images", params={"size": preprocessing.size})
    x = x.append_op(
        "normalize_input", "normalized", scale=1 / (255 * std), shift=-mean / std, bgr=preprocessing.channels == "bgr"
    )
    output = LOWERINGS[type(network)](Lowering(network), x, network).append_op("compute_probability", "probability")
    ((name, count),) = Counter(node.name for node in sort_topologically(output)).most_common(1)
    if count > 1:
        raise UsageError(f"{count} graph nodes are named {name!r}. Use each layer once, and name each node uniquely.")
    return output
