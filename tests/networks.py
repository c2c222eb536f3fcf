"""Networks for numerical equivalence tests. Importing this module requires only torch."""

import math

import torch

from forgedeploy import models
from forgedeploy.graph import ops
from forgedeploy.graph.lower import lower
from forgedeploy.metadata import Preprocessing


@torch.no_grad()
def create_perturbed_network(name, **architecture):
    """Return the network `name` with every weight, bias and statistic perturbed, so that dropping one is detected."""
    torch.manual_seed(0)
    network = models.create(name, **architecture).eval()
    for key, value in network.state_dict().items():
        if key.endswith("running_var"):
            value.uniform_(0.5, 2)
        elif value.is_floating_point():
            value += torch.randn_like(value) * (
                0.2 if value.ndim == 1 or "table" in key else value[0].numel() ** -0.5 / 2
            )
    return network


def create_exporter(name, **architecture):
    """Return an `Exporter` for a perturbed network of the preset `name`."""
    from forgedeploy.export.exporter import Exporter
    from forgedeploy.models.checkpoint import Checkpoint

    checkpoint = Checkpoint.create_untrained(name, **architecture)
    checkpoint.network = create_perturbed_network(name, **architecture)
    return Exporter(checkpoint)


@torch.no_grad()
def create_graph_example(name, batch_size=3, **architecture):
    """Return the unoptimized graph of the network `name`, `batch_size` distinct uint8 inputs, and their outputs."""
    network = create_perturbed_network(name, **architecture)
    size = network.config.size
    input_batch = torch.randint(256, (batch_size, size, size, 3), dtype=torch.uint8)
    input_batch[1:, : size // 2] //= 3
    expected = models.predict(network, input_batch, Preprocessing(size))
    assert expected.std() > 0.01
    return lower(network, Preprocessing(size)), input_batch, expected


def compute_reference_head(x, projection_weight, norm_input_weight, bias, eps):
    """Return the probabilities that `kernels.head.head` must produce for the same arguments."""
    logits = ops.divide_by_rms(x @ projection_weight.T, x @ norm_input_weight.T, bias, eps)
    return ops.compute_probability(
        ops.pixel_shuffle(logits, math.isqrt(x.shape[1]), math.isqrt(len(projection_weight)))
    )
