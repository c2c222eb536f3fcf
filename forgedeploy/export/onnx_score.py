"""Write `runtime.score` as ONNX nodes, so that a client need not implement it."""

import numpy as np

from forgedeploy.export.onnx_writer import OnnxWriter
from forgedeploy.metadata import ModelMetadata
from forgedeploy.runtime import score

_MAX_TOP_K = 3840  # TensorRT's TopK supports no larger K.


def write_score(writer: OnnxWriter, probability: str, metadata: ModelMetadata) -> str:
    """Write the image score of the value named `probability`, and return the name of the float32 [batch] result."""
    writer.scope, writer.dtype = "score", np.float32
    pixel_count = metadata.preprocessing.size**2
    remaining_values, remaining_count, chunks = (
        writer.reshape(probability, pixel_count),
        score.get_top_k_count(pixel_count),
        [],
    )
    while remaining_count:
        chunks.append(
            writer.add_node(
                "TopK",
                remaining_values,
                writer.add_int64_constant(chunk_size := min(remaining_count, _MAX_TOP_K)),
                axis=1,
            )
        )
        writer.nodes[-1].output.append(indices := f"{chunks[-1]}/indices")
        if remaining_count := remaining_count - chunk_size:
            remaining_values = writer.add_node(
                "ScatterElements", remaining_values, indices, writer.add_node("Neg", chunks[-1]), axis=1
            )
    top_values = writer.add_node("Concat", *chunks, axis=1)
    if metadata.pooling == "probabilities":
        return writer.add_node("ReduceMean", top_values, writer.add_int64_constant(1), keepdims=0)
    top_values = writer.add_node(
        "Clip",
        top_values,
        writer.add_constant(score.PROBABILITY_EPSILON),
        writer.add_constant(1 - score.PROBABILITY_EPSILON),
    )
    logits = writer.add_node(
        "Sub",
        writer.add_node("Log", top_values),
        writer.add_node("Log", writer.add_node("Sub", writer.add_constant(1), top_values)),
    )
    return writer.add_node(
        "Sigmoid",
        writer.add_node(
            "Div",
            writer.add_node("ReduceMean", logits, writer.add_int64_constant(1), keepdims=0),
            writer.add_constant(score.TEMPERATURE),
        ),
    )
