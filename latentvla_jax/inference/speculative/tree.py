"""The draft tree, the proposer interface, and the replay of recorded outputs."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

# The interface between a proposer, which drafts tokens on the host, and the decode loop, which verifies them.

UNCONSTRAINED_TOKEN = -1


class DraftTree(NamedTuple):
    """A tree of draft tokens that continue the generated text.

    Node 0 is the last generated token. Parents precede their children, and siblings have distinct tokens.

    Attributes:
        tokens: the token at each node.
        parents: the index of each node's parent; the root is its own parent.
        forced: the token that must follow each node, or `UNCONSTRAINED_TOKEN`. If empty, no node is constrained.
    """

    tokens: Sequence[int]
    parents: Sequence[int]
    forced: Sequence[int] = ()


Proposer = Callable[[Sequence[int], int], DraftTree]
"""Maps (generated tokens, maximum node count) to a draft tree.

The decode loop first calls it with no tokens and one node, and reads only `forced` from that tree.
"""


def propose_root_only(generated: Sequence[int], max_nodes: int) -> DraftTree:
    """Returns a tree with only the root, which disables speculative decoding."""
    return DraftTree([generated[-1] if generated else 0], [0])


# An incremental fold over a growing token sequence.


class IncrementalFold[State]:
    """Folds `update_state` over tokens. A call resumes from the previous one, or restarts if the prefix changed."""

    def __init__(self, make_initial_state: Callable[[], State], update_state: Callable[[State, int], State]) -> None:
        self._make_initial_state, self._update_state = make_initial_state, update_state
        self._folded_tokens: list[int] = []
        self._state = make_initial_state()

    def __call__(self, tokens: Sequence[int]) -> State:
        tokens = list(tokens)
        if tokens[: len(self._folded_tokens)] != self._folded_tokens:
            self._folded_tokens, self._state = [], self._make_initial_state()
        for token in tokens[len(self._folded_tokens) :]:
            self._state = self._update_state(self._state, int(token))
        self._folded_tokens = tokens
        return self._state


# Replays recorded tokens, to benchmark models with random weights and to count a proposer's forward passes.


def make_replay_proposer(proposer: Proposer, recorded_ids: Sequence[int]) -> Proposer:
    """Returns a proposer with the same trees as `proposer`, which forces the decode loop to emit `recorded_ids`."""

    def propose_forced_tree(generated: Sequence[int], max_nodes: int) -> DraftTree:
        tree = proposer(generated, max_nodes)
        next_positions = [len(generated)]
        for parent in tree.parents[1:]:
            next_positions.append(next_positions[parent] + 1)
        return tree._replace(
            forced=[
                recorded_ids[position] if position < len(recorded_ids) else UNCONSTRAINED_TOKEN
                for position in next_positions
            ]
        )

    return propose_forced_tree


def count_decode_steps(proposer: Proposer, recorded_ids: Sequence[int], max_nodes: int) -> int:
    """Returns the number of forward passes that emit `recorded_ids`, excluding the prefill, which emits the first."""
    num_decode_steps, token_count = 0, 1
    while token_count < len(recorded_ids):
        tree = proposer(recorded_ids[:token_count], max_nodes)
        accepted_node = 0
        for node in range(1, len(tree.tokens)):
            if token_count < len(recorded_ids) and (tree.parents[node], tree.tokens[node]) == (
                accepted_node,
                recorded_ids[token_count],
            ):
                accepted_node, token_count = node, token_count + 1
        num_decode_steps, token_count = num_decode_steps + 1, token_count + 1
    return num_decode_steps
