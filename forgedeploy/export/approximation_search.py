"""Search for the lossy graph optimizations that a model tolerates."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch

from forgedeploy.graph.approximations import Approximation, apply_approximations, list_approximations
from forgedeploy.graph.execute import Program
from forgedeploy.graph.node import Node
from forgedeploy.parity.tolerances import Tolerances
from forgedeploy.utils.progress import track_progress


@torch.no_grad()
def iter_approximation_candidates(
    graph: Node, input_images: Sequence[np.ndarray], tolerances: Tolerances, budget_fraction: float, threshold: float
) -> Iterator[dict[str, Approximation]]:
    """Return an iterator over sets of approximations by node name, from the most aggressive to the empty set.

    The first set holds the cheapest approximations that keep the error on `input_images` within `budget_fraction` of
    `tolerances`, with masks binarized at `threshold`. Each later set drops one approximation.
    """
    candidates = list_approximations(graph) if input_images else {}
    batches = [torch.tensor(input_image[None]) for input_image in input_images]
    exact_outputs = list(map(Program(graph), batches)) if candidates else []
    error_budget = (
        torch.tensor([tolerances.flipped_pixels, tolerances.mean_error]) * budget_fraction * len(input_images)
    )

    def is_within_budget(selected: Mapping[str, Approximation]) -> bool:
        program, total_error = Program(apply_approximations(graph, selected)), torch.zeros(2)
        for batch, expected in zip(batches, exact_outputs, strict=True):
            actual = program(batch)
            flipped = ((actual > threshold) != (expected > threshold)).float().mean()
            if not (
                (total_error := total_error + torch.stack([flipped, (actual - expected).abs().mean()])) <= error_budget
            ).all():
                return False
        return True

    selected: dict[str, Approximation] = {}
    for name, approximations in track_progress(candidates.items(), "Evaluating approximations"):
        selected |= next(
            (
                {name: approximation}
                for approximation in approximations
                if is_within_budget(selected | {name: approximation})
            ),
            {},
        )
    return (dict(list(selected.items())[:count]) for count in range(len(selected), -1, -1))
