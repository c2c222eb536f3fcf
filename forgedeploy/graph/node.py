"""The graph data structure: nodes reference their inputs, and a graph is represented by its output node."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """An immutable operation in a graph, compared and hashed by identity."""

    op: str
    """The name of a function in `ops`, which is called with the values of `inputs` and with `params`."""
    name: str
    """An opaque identifier that is unique in the graph. Reports show it, so a layer is named after its module."""
    inputs: tuple["Node", ...] = ()
    params: dict[str, Any] = field(default_factory=dict)
    derived_from: tuple[str, ...] = ()
    """The `origins` of the nodes that a rewrite merged or split into this one."""

    @property
    def origins(self) -> tuple[str, ...]:
        """The names of the original nodes whose precision and quantization this node inherits."""
        return self.derived_from or (self.name,)

    def __getitem__(self, key: str) -> Any:
        return self.params[key]

    def __repr__(self) -> str:
        return f"<{self.op} {self.name}>"

    def append_op(self, op: str, name: str, *other_inputs: "Node", **params: Any) -> "Node":
        """Return a new `op` node whose inputs are this node followed by `other_inputs`."""
        return Node(op, name, (self, *other_inputs), params)

    def append_derived_op(
        self, op: str, sources: Sequence["Node"], *other_inputs: "Node", label: str = "", **params: Any
    ) -> "Node":
        """Return a node as `append_op` does, which computes all or part of `sources` and has their `origins`.

        `label` keeps the names unique where several `op` nodes derive from the same `sources`.
        """
        name = f"{'+'.join(source.name for source in sources)}:{label or op}"
        origins = tuple(origin for source in sources for origin in source.origins)
        return Node(op, name, (self, *other_inputs), params, origins)

    def replace_inputs_and_params(self, *inputs: "Node", **params: Any) -> "Node":
        """Return a copy with `params` merged in, and with its inputs replaced by `inputs` unless that is empty."""
        return replace(self, inputs=inputs or self.inputs, params=self.params | params)

    def match_chain(self, *ops: str) -> list["Node"] | None:
        """Return this node and its chain of first inputs if their operations equal `ops`, and None otherwise."""
        nodes = [self]
        while len(nodes) < len(ops) and nodes[-1].inputs:
            nodes.append(nodes[-1].inputs[0])
        return nodes if tuple(node.op for node in nodes) == ops else None


def sort_topologically(output: Node) -> list[Node]:
    """Return the nodes of the graph `output`, each after its inputs."""
    visited: dict[Node, None] = {}
    stack = [output]
    while stack:
        if pending := [node for node in stack[-1].inputs if node not in visited]:
            stack.append(pending[0])
        else:
            visited[stack.pop()] = None
    return list(visited)


def count_uses(output: Node) -> Counter[str]:
    """Return how many times each node of the graph `output` is used as an input, by node name."""
    return Counter(source.name for node in sort_topologically(output) for source in node.inputs)


Rule = Callable[[Node, Counter[str]], Node | None]
"""A rewrite that takes a node and the use counts by node name, and returns an equivalent node or None."""


def apply_rule(rule: Rule, output: Node) -> tuple[Node, int]:
    """Apply `rule` to each node of the graph `output`, and return the rewritten graph and the match count."""
    use_counts, match_count = count_uses(output), 0
    rewritten: dict[Node, Node] = {}
    for node in sort_topologically(output):
        current = node.replace_inputs_and_params(*(rewritten[source] for source in node.inputs))
        if replacement := rule(current, use_counts):
            match_count += 1
            use_counts[replacement.name] = use_counts[node.name]
        rewritten[node] = replacement or current
    return rewritten[output], match_count
