"""List the INT8 variants of a graph, from the most quantized layers to the fewest."""

from collections.abc import Iterator, Sequence

import numpy as np

from forgedeploy.export.graph_stages import GraphVariant, exclude_from_int8, quantize_graph
from forgedeploy.export.sensitivity import count_macs, rank_by_sensitivity
from forgedeploy.utils.progress import log, track_progress

_SENSITIVITY_IMAGE_COUNT = 12
_MAX_FP16_MAC_FRACTION = 0.5


def iter_int8_candidates(variant: GraphVariant, input_images: Sequence[np.ndarray]) -> Iterator[GraphVariant]:
    """Yield quantized forms of `variant`, calibrated on `input_images`.

    The first keeps no layer in FP16. Later ones keep the 1, 2, 4, 8, ... most sensitive layers.
    """
    quantized = quantize_graph(variant, track_progress(input_images, "Calibrating INT8"))
    yield quantized
    ranked_names = rank_by_sensitivity(
        variant.output,
        quantized.int8_layers,
        track_progress(input_images[:_SENSITIVITY_IMAGE_COUNT], "Finding sensitive layers"),
    )
    mac_counts, fp16_count = count_macs(variant.output), 1
    while fp16_count < len(ranked_names) and sum(
        mac_counts[name] for name in ranked_names[:fp16_count]
    ) < _MAX_FP16_MAC_FRACTION * sum(mac_counts.values()):
        log.info("Keeping the %d most sensitive layers in FP16.", fp16_count)
        yield exclude_from_int8(quantized, ranked_names[:fp16_count])
        fp16_count *= 2
