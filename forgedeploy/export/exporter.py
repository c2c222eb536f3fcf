"""The export stage, which converts a checkpoint to a graph, and a graph to an unverified bundle of ONNX files."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache, cached_property, partial

import numpy as np
from onnx import ModelProto

from forgedeploy.export.bundle_files import compute_golden_samples
from forgedeploy.export.graph_stages import GraphVariant, convert_to_onnx
from forgedeploy.export.onnx_writer import Target
from forgedeploy.export.quantize import QuantizedLayer
from forgedeploy.graph.lower import lower
from forgedeploy.graph.node import Node
from forgedeploy.graph.precision import find_overflow_risks
from forgedeploy.graph.rewrites import optimize_graph
from forgedeploy.models.checkpoint import Checkpoint
from forgedeploy.runtime.backends.pytorch import TorchBackend
from forgedeploy.runtime.bundle import CPU_GRAPH, GOLDEN, GRAPH, Bundle
from forgedeploy.runtime.golden import GoldenSamples
from forgedeploy.runtime.precisions import PRECISIONS
from forgedeploy.runtime.profiles import DEFAULT_PROFILES


class Exporter:
    """An exporter converts one checkpoint, and computes each intermediate result once, on first use."""

    def __init__(self, checkpoint: Checkpoint, range_inputs: Iterable[np.ndarray] = ()) -> None:
        """Wrap `checkpoint`. Activation ranges are measured on `range_inputs`, the network inputs of real images."""
        self.checkpoint, self.card, self._range_inputs = checkpoint, checkpoint.card, range_inputs
        self.reference = TorchBackend(checkpoint.network, self.card.preprocessing)

    @cached_property
    def graph(self) -> Node:
        """Return the output node of the lowered and optimized graph."""
        return optimize_graph(lower(self.checkpoint.network, self.card.preprocessing))

    @cached_property
    def golden(self) -> GoldenSamples:
        """Return synthetic inputs with PyTorch's outputs for them."""
        return compute_golden_samples(self.reference, self.card.preprocessing.size)

    @cached_property
    def fp32_nodes(self) -> set[str]:
        """Return the names of the nodes that must stay FP32 because they could overflow FP16."""
        return find_overflow_risks(self.graph, (*self._range_inputs, self.golden.inputs[0]))

    def export_graph(self, precision: str, quantized: Mapping[str, QuantizedLayer] | None = None) -> GraphVariant:
        """Return the exact graph in `precision`, with the layers in `quantized` in INT8."""
        fp32_nodes = frozenset(self.fp32_nodes if PRECISIONS[precision].uses_fp16 else ())
        return GraphVariant(self.graph, precision, fp32_nodes, int8_layers=quantized or {})

    def export_model(
        self, target: Target, precision: str, quantized: Mapping[str, QuantizedLayer] | None = None
    ) -> ModelProto:
        """Return the ONNX model for `target` in `precision`, with the layers in `quantized` in INT8."""
        return convert_to_onnx(self.export_graph(precision, quantized), self.card, target)

    def package_graph(self, variant: GraphVariant, profiles: Sequence[Sequence[int]] = DEFAULT_PROFILES) -> Bundle:
        """Return an in-memory bundle of `variant` for `profiles`, with lazily exported files and no TensorRT plan."""

        def serialize_model(target: Target) -> bytes:
            return bytes(convert_to_onnx(variant, self.card, target).SerializeToString())

        bundle = Bundle(self.card, variant.precision, self.checkpoint.identity, [list(profile) for profile in profiles])
        bundle.readers = {
            GRAPH: cache(partial(serialize_model, "gpu")),
            CPU_GRAPH: cache(partial(serialize_model, "cpu")),
            GOLDEN: cache(lambda: self.golden.to_bytes()),
        }
        bundle.lineage = self.checkpoint.lineage
        return bundle

    def create_bundle(
        self,
        precision: str,
        quantized: Mapping[str, QuantizedLayer] | None = None,
        profiles: Sequence[Sequence[int]] = DEFAULT_PROFILES,
    ) -> Bundle:
        """Return the bundle of the exact graph in `precision` for `profiles`, with `quantized` layers in INT8."""
        return self.package_graph(self.export_graph(precision, quantized), profiles)
