"""The proposers for trajectories, in digits and in motion primitives."""

import itertools
import re
from bisect import bisect
from collections.abc import Callable, Sequence
from heapq import heappop, heappush
from math import hypot
from typing import NamedTuple

import numpy as np

from latentvla_jax.inference.speculative.motion_model import NumberForecast
from latentvla_jax.inference.speculative.number_trie import NumberTokenTrie, TrieEdge, TrieNode, make_trie_node
from latentvla_jax.inference.speculative.tree import DraftTree, IncrementalFold, Proposer, propose_root_only
from latentvla_jax.tokenization.motion_primitives import (
    OFFSET_START,
    ORIGIN_POSE,
    PRIMITIVE_PATTERN,
    MotionTokenFormat,
    MotionVocabulary,
    format_primitive_token,
)
from latentvla_jax.tokenization.trajectory import ANSWER_START, MAX_INTEGER_DIGITS, TrajectoryFormat

# Builds a draft tree of the most probable continuations of an answer, from a forecast of each of its numbers.

NumberSlot = tuple[TrieNode, float, float, Callable[[int], "NumberSlot | None"]]
"""A number to generate: (trie node, forecast center, forecast scale, function from its value to the next slot)."""

SlotParser = Callable[[int, str], tuple[int, int] | None]
"""Maps (slot index, text since the previous slot) to (value, end offset), or to None if the slot is incomplete."""

_ANSWER_TAG_PREFIX = ANSWER_START.removesuffix(">")  # The final ">" may be tokenized together with the following text.
_TEXT_REPLY_PATTERN = re.compile(f"{ANSWER_START}[A-Za-z]")
_MAX_TAIL_LENGTH = 32
# The probability that a model splits text into other tokens than the tokenizer does.
_NONCANONICAL_SPLIT_PROBABILITY = 1e-3

# (probability of reaching the slot, slot).
_WeightedSlot = tuple[float, NumberSlot]
# (negative probability, tie-breaker, parent node, weighted slot, partial value, sibling edges, edge index, directions
# in which sibling edges remain to be pushed).
_FrontierEntry = tuple[float, int, int, _WeightedSlot, int, Sequence[TrieEdge], int, Sequence[int]]
_BOTH_DIRECTIONS = (-1, 1)


def make_final_slot(trie_node: TrieNode) -> NumberSlot:
    """Returns the slot for the fixed text that ends an answer."""
    return trie_node, 0.0, 1.0, lambda _: None


class _AnswerState(NamedTuple):
    """The parsing state of an answer. `tail` is the text since the last complete slot."""

    is_open: bool
    slot_index: int
    slot: NumberSlot | None
    tail: str


class NumberProposer:
    """A proposer for one answer from `first_slot` on. It delegates reasoning and text replies to `text_proposer`."""

    def __init__(
        self,
        trie: NumberTokenTrie,
        first_slot: NumberSlot,
        parse_slot: SlotParser,
        assistant_prefix: str,
        text_proposer: Proposer,
    ) -> None:
        self._trie, self._parse_slot, self._text_proposer = trie, parse_slot, text_proposer
        initial_state = self._update_state(_AnswerState(False, 0, first_slot, ""), assistant_prefix)
        self._fold_tokens = IncrementalFold(
            lambda: initial_state, lambda state, token: self._update_state(state, trie.decode_cached(token))
        )

    def __call__(self, generated: Sequence[int], max_nodes: int) -> DraftTree:
        if max_nodes <= 1 or not len(generated):
            return propose_root_only(generated, max_nodes)
        is_open, _, slot, tail = self._fold_tokens(generated)
        if not is_open or _TEXT_REPLY_PATTERN.match(tail):
            return self._text_proposer(generated, max_nodes)
        search = _TreeSearch(self._trie)
        if slot:
            search.add_root_edges((1.0, slot), 0, slot[0], tail)
        return search.build_tree(generated[-1], max_nodes)

    def _update_state(self, state: _AnswerState, text: str) -> _AnswerState:
        is_open, slot_index, slot, tail = state
        if _TEXT_REPLY_PATTERN.match(tail):
            return state
        tail += text
        if _ANSWER_TAG_PREFIX in tail and not is_open:
            is_open, tail = True, tail[tail.index(_ANSWER_TAG_PREFIX) :]
        while is_open and (parsed := self._parse_slot(slot_index, tail)):
            slot_index, slot, tail = slot_index + 1, slot and slot[3](parsed[0]), tail[parsed[1] :]
        return _AnswerState(is_open, slot_index, slot, tail[-_MAX_TAIL_LENGTH:])


class _TreeSearch:
    """A best-first search, whose frontier contains the trie edges that are not yet in the draft tree.

    The probability of an edge is the forecast's mass over the edge's range. For each trie node, only the edge at the
    forecast's center is pushed at first, and its siblings when it is popped, so the cost is linear in the tree size.
    """

    def __init__(self, trie: NumberTokenTrie) -> None:
        self._trie = trie
        self._frontier: list[_FrontierEntry] = []
        self._entry_counter = itertools.count()

    def add_root_edges(
        self, weighted_slot: _WeightedSlot, value: int, trie_node: TrieNode, generated_text: str
    ) -> None:
        """Pushes the edges that can follow `generated_text`, as children of the root."""
        encode = self._trie.encode_cached
        probability, slot = weighted_slot
        for edge in trie_node.edges:
            if generated_text.startswith(edge.text):
                remaining_text = generated_text[len(edge.text) :]
                if not remaining_text and edge.text:
                    self._push_edge(0, weighted_slot, value, [edge._replace(tokens=())], 0, ())
                elif edge.child:
                    self.add_root_edges(weighted_slot, value + edge.offset, edge.child, remaining_text)
            elif edge.text.startswith(generated_text):
                tokens = encode(edge.text[len(generated_text) :])
                is_canonical = encode(generated_text) + tokens == edge.tokens
                adjusted_slot = weighted_slot if is_canonical else (probability * _NONCANONICAL_SPLIT_PROBABILITY, slot)
                self._push_edge(0, adjusted_slot, value, [edge._replace(tokens=tokens)], 0, ())

    def build_tree(self, root: int, max_nodes: int) -> DraftTree:
        frontier, push_edge = self._frontier, self._push_edge
        tokens, parents = [root], [0]
        children: dict[tuple[int, int], int] = {}  # Edges may share a token prefix.
        while frontier and len(tokens) < max_nodes:
            cost, _, node, weighted_slot, value, edges, edge_index, directions = heappop(frontier)
            for direction in directions:
                if 0 <= edge_index + direction < len(edges):
                    push_edge(node, weighted_slot, value, edges, edge_index + direction, (direction,))
            _, edge_tokens, _, _, offset, child = edges[edge_index]
            for token in edge_tokens:
                parent, node = node, children.setdefault((node, token), len(tokens))
                if node == len(tokens):
                    tokens.append(token)
                    parents.append(parent)
            value += offset
            _, (_, center, _, get_next_slot) = weighted_slot
            if child is None:
                if not (slot := get_next_slot(value)):
                    continue
                child, center, _, _ = slot
                weighted_slot, value = (-cost, slot), 0
            push_edge(
                node, weighted_slot, value, child.edges, bisect(child.boundaries, center - value), _BOTH_DIRECTIONS
            )
        return DraftTree(tokens[:max_nodes], parents[:max_nodes])

    def _push_edge(
        self,
        node: int,
        weighted_slot: _WeightedSlot,
        value: int,
        edges: Sequence[TrieEdge],
        edge_index: int,
        directions: Sequence[int],
    ) -> None:
        probability, (_, center, scale, _) = weighted_slot
        edge = edges[edge_index]
        low, high = value + edge.low - center, value + edge.high - center
        # Student's t distribution with two degrees of freedom has heavy tails and a closed-form CDF.
        cost = 0.5 * probability * (low / hypot(low, scale) - high / hypot(high, scale))
        heappush(
            self._frontier, (cost, next(self._entry_counter), node, weighted_slot, value, edges, edge_index, directions)
        )


# The proposer for waypoints that are serialized as digits, with one slot for each number.

_COMPLETE_NUMBER_PATTERN = re.compile(rf"-?\d{{1,{MAX_INTEGER_DIGITS}}}(?:\.\d+)?(?=[^\d.])", re.ASCII)


class DigitProposer(NumberProposer):
    """A proposer for one answer. It delegates the text before the answer tag to `text_proposer`."""

    def __init__(
        self,
        trie: NumberTokenTrie,
        trajectory_format: TrajectoryFormat,
        forecast: NumberForecast,
        assistant_prefix: str,
        text_proposer: Proposer,
    ) -> None:
        *number_nodes, final_node = trie.get_answer_nodes(trajectory_format)

        def make_slot(index: int, forecast: NumberForecast) -> NumberSlot:
            if index == len(number_nodes):
                return make_final_slot(final_node)
            center, scale, forecast_next = forecast
            return number_nodes[index], center, scale, lambda value: make_slot(index + 1, forecast_next(value))

        def parse_slot(_: int, text: str) -> tuple[int, int] | None:
            number = _COMPLETE_NUMBER_PATTERN.search(text)
            return (round(float(number[0]) * 10**trajectory_format.decimals), number.end()) if number else None

        super().__init__(trie, make_slot(0, forecast), parse_slot, assistant_prefix, text_proposer)


# The proposer for motion tokens: the primitives nearest to the forecast waypoint, then their residual offsets.

# Primitives proposed in addition to the `top_k` that training samples from, because the forecast is inexact.
_EXTRA_PRIMITIVE_COUNT = 12


class MotionSlotBuilder:
    """Builds the slots of one answer. Forecasts are (x, y, heading) in units of the last decimal of `pose_format`."""

    def __init__(
        self,
        trie: NumberTokenTrie,
        vocabulary: MotionVocabulary,
        token_format: MotionTokenFormat,
        pose_format: TrajectoryFormat,
        top_k: int,
    ) -> None:
        self._trie, self._vocabulary, self._format, self._top_k = trie, vocabulary, token_format, top_k
        self._step_count, self._units = pose_format.points, 10**pose_format.decimals
        self._offset_ratio = 10**token_format.decimals / self._units

    def make_proposer(self, forecast: NumberForecast, assistant_prefix: str, text_proposer: Proposer) -> Proposer:
        return NumberProposer(
            self._trie,
            self._make_primitive_slot(0, ORIGIN_POSE, forecast),
            self._parse_slot,
            assistant_prefix,
            text_proposer,
        )

    def _parse_slot(self, index: int, text: str) -> tuple[int, int] | None:
        pattern: re.Pattern[str] = self._format.number_pattern if index % (1 + self._format.dims) else PRIMITIVE_PATTERN
        if not (match := pattern.search(text)):
            return None
        return int(match[1] if pattern is PRIMITIVE_PATTERN else match[0].replace(".", "")), match.end()

    def _make_primitive_slot(self, step: int, pose: np.ndarray, forecast: NumberForecast) -> NumberSlot:
        """Returns the slot for the primitive of `step`. `pose` is the pose after the preceding primitives."""
        suffix = "]" * bool(self._format.dims)
        if step == self._step_count:
            return make_final_slot(self._trie.make_final_node(suffix + "]"))
        expected, next_forecast = [], forecast
        for _ in range(3):
            expected.append(next_forecast[0] / self._units)
            next_forecast = next_forecast[2](next_forecast[0])
        ranked = self._vocabulary.find_nearest(pose, np.array(expected), self._top_k + _EXTRA_PRIMITIVE_COUNT).tolist()
        separator, edges = f"{suffix}, " if step else f"{ANSWER_START}[", []
        for rank, index in enumerate(ranked):
            # Ranks map to the positions 0, -1, 1, -2, ...
            text, position = separator + format_primitive_token(index), (rank + 1) // 2 * (-1) ** rank
            edges.append(TrieEdge(text, self._trie.encode_cached(text), position - 0.5, position + 0.5, index, None))

        def get_next_slot(index: int) -> NumberSlot | None:
            if index >= self._format.primitive_count:
                return None
            return self._make_offset_slot(step, 0, self._vocabulary.apply_primitive(pose, index), forecast)

        return make_trie_node(edges), 0.0, 1 + self._top_k / 2, get_next_slot

    def _make_offset_slot(self, step: int, axis: int, pose: np.ndarray, forecast: NumberForecast) -> NumberSlot:
        if axis == 3:
            return self._make_primitive_slot(step + 1, pose, forecast)
        center, scale, forecast_next = forecast
        pose_value = float(pose[axis]) * self._units
        ratio = self._offset_ratio
        if axis >= self._format.dims:
            # This axis is not serialized. With offsets, the forecast predicts the heading better than `pose` does.
            assumed_value = center if self._format.dims else pose_value
            return self._make_offset_slot(step, axis + 1, pose, forecast_next(assumed_value))
        return (
            self._trie.get_sign_node(self._format.offset_format, ", " if axis else OFFSET_START),
            (center - pose_value) * ratio,
            scale * ratio,
            lambda value: self._make_offset_slot(step, axis + 1, pose, forecast_next(pose_value + value / ratio)),
        )
