"""A trie of all serializations of an answer, in which each edge covers a range of values.

Each character narrows the range: after `, -` the number is negative, and after `, -3.` it is between -4 and -3. Values
are in units of the last decimal, so a complete number covers half a unit in each direction.
"""

import functools
from typing import NamedTuple

from tokenizers import Tokenizer

from latentvla_jax.tokenization.trajectory import (
    ANSWER_END,
    ANSWER_START,
    END_OF_TURN,
    MAX_INTEGER_DIGITS,
    TrajectoryFormat,
)


class TrieEdge(NamedTuple):
    """A possible next text. It adds `offset` to the number, which is complete if `child` is None."""

    text: str
    tokens: tuple[int, ...]
    low: float
    high: float
    offset: int
    child: "TrieNode | None"


class TrieNode(NamedTuple):
    """Edges in ascending order of value, and the boundaries between them, relative to the partial value."""

    edges: tuple[TrieEdge, ...]
    boundaries: tuple[float, ...]


class NumberTokenTrie:
    """Builds trie nodes on demand and caches them, so that drafting rarely calls the tokenizer."""

    def __init__(self, tokenizer: Tokenizer, end_of_turn: str = END_OF_TURN) -> None:
        self.end_of_turn = end_of_turn
        self._tokenizer = tokenizer
        self.encode_cached = functools.cache(self.encode)
        self.decode_cached = functools.cache(self._decode_token)
        self.get_answer_nodes = functools.cache(self._make_answer_nodes)
        self.get_sign_node = functools.cache(self._make_sign_node)
        self._get_digit_node = functools.cache(self._make_digit_node)

    def encode(self, text: str) -> tuple[int, ...]:
        return tuple(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def _decode_token(self, token: int) -> str:
        return self._tokenizer.decode([token], skip_special_tokens=False)

    def _make_answer_nodes(self, number_format: TrajectoryFormat) -> tuple[TrieNode, ...]:
        """Returns the root node of each number, which covers its separator and sign, and then the final node."""
        bracket_count = 1 + number_format.outer_brackets
        first_node, next_point_node, next_number_node = (
            self._make_sign_node(number_format, separator)
            for separator in (ANSWER_START + number_format.leading_text + "[" * bracket_count, "], [", ", ")
        )
        nodes = [next_point_node, *[next_number_node] * (number_format.dims - 1)] * number_format.points
        return (first_node, *nodes[1:], self.make_final_node("]" * bracket_count + number_format.trailing_text))

    def make_final_node(self, brackets: str) -> TrieNode:
        text = brackets + ANSWER_END + self.end_of_turn
        return make_trie_node([TrieEdge(text, self.encode_cached(text), -1e12, 1e12, 0, None)])

    def _make_sign_node(self, number_format: TrajectoryFormat, separator: str) -> TrieNode:
        """Returns the node for `separator` and the sign, which tokenizers merge into one token."""
        edges = []
        for sign, text in ((-1, separator + "-"), (1, separator)):
            digit_node = self._make_first_digit_node(number_format, sign)
            low, high = digit_node.edges[0].low, digit_node.edges[-1].high
            edges.append(TrieEdge(text, self.encode_cached(text), low, high, 0, digit_node))
        return make_trie_node(edges)

    def _make_first_digit_node(self, number_format: TrajectoryFormat, sign: int) -> TrieNode:
        """Returns a node with one edge for each digit and each possible number of integer digits."""
        edges = [
            self._make_digit_edge(number_format, sign, digit, exponent, near_zero=True)
            for exponent in range(MAX_INTEGER_DIGITS)
            for digit in range(1 if exponent else 0, 10)
        ]
        return make_trie_node(edges)

    def _make_digit_node(self, number_format: TrajectoryFormat, sign: int, exponent: int, near_zero: bool) -> TrieNode:
        return make_trie_node(
            [self._make_digit_edge(number_format, sign, digit, exponent, near_zero) for digit in range(10)]
        )

    def _make_digit_edge(
        self, number_format: TrajectoryFormat, sign: int, digit: int, exponent: int, near_zero: bool
    ) -> TrieEdge:
        """Returns the edge for `digit` * 10 ** `exponent`. `near_zero` is whether all preceding digits are zero."""
        width = 10 ** (exponent + number_format.decimals)
        near_zero = near_zero and digit == 0
        sign_boundary = 0.0 if number_format.negative_zero else -0.5
        inner = sign_boundary if near_zero else sign * (digit * width - 0.5)
        outer = sign * ((digit + 1) * width - 0.5)
        text = f"{digit}." if exponent == 0 and number_format.decimals else str(digit)
        if width == 1 and digit == 0 and exponent < -1 and not number_format.padded:
            text = ""  # 0.10 is serialized as 0.1.
        child = self._get_digit_node(number_format, sign, exponent - 1, near_zero) if width > 1 else None
        return TrieEdge(
            text, self.encode_cached(text), min(inner, outer), max(inner, outer), sign * digit * width, child
        )


def make_trie_node(edges: list[TrieEdge]) -> TrieNode:
    edges = sorted((edge for edge in edges if edge.low < edge.high), key=lambda edge: edge.low)
    return TrieNode(tuple(edges), tuple(edge.low for edge in edges[1:]))
