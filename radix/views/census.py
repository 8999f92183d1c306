"""Counts the tree for a view: at most `MAX_COUNTED` nodes, from the top, however large the tree is."""

from itertools import islice

from radix.tokens import WIDTH
from radix.tree.checkpoints import ends_a_checkpoint
from radix.tree.nodes import Node, descendants
from radix.views.tenant import SeenNode

MAX_COUNTED = 12_000
ROOT = 0  # its number in a census


class Census:
    """Numbers the top of a tree breadth first, and counts the nodes and the tokens of each subtree."""

    def __init__(self, root: SeenNode) -> None:
        self.nodes = [root]
        self.complete = True
        self.checkpoint_nodes: list[SeenNode] = []  # those of checkpoints that are not whole too
        self.checkpoints: dict[int, SeenNode] = {}  # the last node of each whole one, by the number of its hook
        self._hooks: set[int] = set()
        self._children: dict[int, range] = {}  # by the number of their parent
        for number, node in enumerate(self.nodes):
            if not node.children:
                continue
            first = len(self.nodes)
            below = node.children.values() if isinstance(node, Node) else node.children
            room = max(MAX_COUNTED + 1 - first - len(self.checkpoint_nodes), 0)
            for child in islice(below, room):
                if child.is_checkpoint:
                    self._add_checkpoint(number, child)
                else:
                    self.nodes.append(child)
            self._children[number] = range(first, len(self.nodes))
            if room < len(node.children):
                self.complete = False
                break

        self.subtree_nodes = [1] * len(self.nodes)
        self.subtree_tokens = [len(node.key) // WIDTH for node in self.nodes]
        for number, children in reversed(self._children.items()):
            self.subtree_nodes[number] += sum(self.subtree_nodes[children.start : children.stop])
            self.subtree_tokens[number] += sum(self.subtree_tokens[children.start : children.stop])

    def _add_checkpoint(self, hook: int, first: SeenNode) -> None:
        self._hooks.add(hook)
        if not isinstance(first, Node):
            self.checkpoint_nodes.append(first)
            self.checkpoints[hook] = first
            return
        chain = [first, *descendants(first)]
        self.checkpoint_nodes += chain
        if ends_a_checkpoint(chain[-1]):
            self.checkpoints[hook] = chain[-1]

    def children(self, number: int) -> range:
        return self._children.get(number, range(0))

    def branches(self, number: int) -> int:
        return len(self.nodes[number].children) - (number in self._hooks)

    def num_sequences(self, number: int) -> int:
        """How many run through a node. One that also holds the checkpoint that it resumes from has two refs on it."""
        ref_count = self.nodes[number].ref_count
        if ref_count < 2 or not self.checkpoints:
            return ref_count
        held_below = [number]
        for each in held_below:
            held_below += [child for child in self.children(each) if self.nodes[child].ref_count]
        on_checkpoints = sum(self.checkpoints[each].ref_count for each in held_below if each in self.checkpoints)
        return max(ref_count - on_checkpoints, 1)
