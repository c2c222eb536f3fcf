"""Mapping of an optimized graph onto the fused GPU kernels."""

from collections import Counter
from collections.abc import Collection

from torch import Tensor

from forgedeploy.graph.execute import Program
from forgedeploy.graph.node import Node, apply_rule, sort_topologically
from forgedeploy.graph.precision import select_fp16_nodes
from forgedeploy.graph.rewrites.batch_encoders import batch_encoders
from forgedeploy.kernels.add_norm import add_norm
from forgedeploy.kernels.head import MAX_WIDTH, head
from forgedeploy.kernels.high_pass import high_pass
from forgedeploy.kernels.window_attention import window_attention


def _select_output(outputs: Tensor, index: int) -> Tensor:
    return outputs[index]


def _fuse_add_norm(output: Node) -> Node:
    """Return the graph `output` with each add and the LayerNorm that consumes it fused into one `add_norm` node."""
    norm_by_input = {
        node.inputs[0]: node for node in sort_topologically(output) if node.match_chain("layer_norm", "add")
    }
    rewritten: dict[Node, Node] = {}
    for node in sort_topologically(output):
        if norm := norm_by_input.get(node):
            x, y = (rewritten[source] for source in node.inputs)
            fused = x.append_derived_op("add_norm", [node, norm], y, **norm.params)
            for index, source in enumerate((node, norm)):
                rewritten[source] = fused.append_derived_op("select_output", [source], index=index)
        elif node not in rewritten:
            rewritten[node] = node.replace_inputs_and_params(*(rewritten[source] for source in node.inputs))
    return rewritten[output]


def fuse_kernels(output: Node, fp32_nodes: Collection[str]) -> Node:
    """Return the graph `output` with batched encoders and fused `add_norm` and `head` nodes.

    The head stays unfused if it is wider than `MAX_WIDTH` or one of its linear layers is in `fp32_nodes`.
    """

    def fuse_head(node: Node, _: Counter[str]) -> Node | None:
        if not (chain := node.match_chain("compute_probability", "pixel_shuffle", "divide_by_rms")):
            return None
        projection, norm_input = chain[2].inputs
        if projection["weight"].shape[1] > MAX_WIDTH or projection.name in fp32_nodes or norm_input.name in fp32_nodes:
            return None
        return projection.inputs[0].append_op(
            "head",
            node.name,
            projection_weight=projection["weight"],
            norm_input_weight=norm_input["weight"],
            **chain[2].params,
        )

    return apply_rule(fuse_head, _fuse_add_norm(batch_encoders(output)[0]))[0]


def create_fused_program(output: Node, device: str, fp32_nodes: Collection[str]) -> Program:
    """Return a program that runs the graph `output` on `device` with the fused kernels, in FP16 except `fp32_nodes`."""
    output = fuse_kernels(output, fp32_nodes)
    kernels = {"window_attention": window_attention, "high_pass": high_pass, "add_norm": add_norm, "head": head}
    return Program(output, device, select_fp16_nodes(output, fp32_nodes), kernels | {"select_output": _select_output})  # type: ignore[arg-type]
