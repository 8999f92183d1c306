"""Which open sequences share a prefix, so that attention can read its KV once for all of them."""

from collections import Counter, defaultdict

from radix.cache import Sequence
from radix.tree.nodes import Node, ancestry


def shared_prefixes(sequences: list[Sequence], min_length: int) -> list[tuple[int, list[int]]]:
    """Disjoint groups, as (tokens shared, indices). Each sequence joins the node that saves the most reads."""
    ends = Counter(sequence._node for sequence in sequences)
    paths = {last: [node for node in ancestry(last) if node.end >= min_length and node.ref_count > 1] for last in ends}
    readers: dict[Node, int] = defaultdict(int)
    for last, path in paths.items():
        for node in path:
            readers[node] += ends[last]
    best = {last: max(path, key=lambda node: (readers[node] - 1) * node.end) for last, path in paths.items() if path}
    groups: dict[Node, list[int]] = defaultdict(list)
    for index, sequence in enumerate(sequences):
        if sequence._node in best:
            groups[best[sequence._node]].append(index)
    return [(node.end, indices) for node, indices in groups.items() if len(indices) > 1]
