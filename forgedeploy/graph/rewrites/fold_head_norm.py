"""Removes the head's full-resolution LayerNorm.

With the expansion weights centered per sub-pixel, LayerNorm and the projection to one channel reduce to a narrow matrix
product divided by a root mean square.
"""

from collections import Counter

from forgedeploy.graph.node import Node


def fold_head_norm(node: Node, _: Counter[str]) -> Node | None:
    """Return an divide_by_rms node to replace the expansion, LayerNorm and projection that end at `node`, or None."""
    if not (chain := node.match_chain("reshape_tokens", "linear", "layer_norm", "reshape_tokens", "linear")):
        return None
    _regroup, head, norm, split, expand = chain
    if len(head["weight"]) != 1 or expand["bias"] is not None:
        return None
    weight = expand["weight"].double().unflatten(0, (-1, split["width"]))
    weight = weight - weight.mean(1, keepdim=True)
    head_weight = head["weight"][0].double()
    projection = expand.inputs[0].append_op(
        "linear", head.name, weight=((head_weight * norm["weight"]) @ weight).float(), bias=None
    )
    norm_input = expand.replace_inputs_and_params(weight=weight.flatten(0, 1).float())
    bias = (head["bias"] + head_weight @ norm["bias"].double()).float()
    return projection.append_op("divide_by_rms", node.name, norm_input, bias=bias, eps=norm["eps"])
