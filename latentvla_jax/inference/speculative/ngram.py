"""The n-gram proposer for reasoning text, and its table of common phrases."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from heapq import heappop, heappush

from latentvla_jax.inference.speculative.number_trie import NumberTokenTrie
from latentvla_jax.inference.speculative.tree import DraftTree, IncrementalFold, propose_root_only
from latentvla_jax.tokenization.trajectory import ANSWER_START, THINK_END, THINK_START

# The templates of NAVSIM-style reasoning: a road edge, one object, then the decision.

_NO_EDGE_SENTENCE = "I don't need to pay attention to any road boundaries."
_EDGE_TEMPLATE = (
    "The {} side of the lane where ego vehicle is located is close to the undrivable area, "
    "so I need to drive slightly to the {}."
)
_NO_OBJECT_SENTENCE = "There are no objects in the current scene that I need to pay attention to."
_OBJECT_TEMPLATE = (
    "I should pay more attention to a {}, located {} meters ahead of ego vehicle and {} meters to the {}. "
    "It is {}, and its motion state is {}."
)
_DECISION_TEMPLATE = (
    "Based on the understanding of the driving scene and the navigation information, the ego should {} and {}."
)

# More frequent sentences are repeated, which increases their n-gram counts.
_EDGE_SENTENCES = (
    _NO_EDGE_SENTENCE,
    _EDGE_TEMPLATE.format("right", "left"),
    _NO_EDGE_SENTENCE,
    _EDGE_TEMPLATE.format("left", "right"),
    _NO_EDGE_SENTENCE,
)
_OBJECT_SENTENCES = (
    *[_NO_OBJECT_SENTENCE] * 4,
    _OBJECT_TEMPLATE.format("vehicle", 12.34, 0.12, "left", "driving forward in the same direction", "moving fastly"),
    _OBJECT_TEMPLATE.format("vehicle", 23.45, 0.56, "right", "driving forward in the same direction", "moving slowly"),
    _OBJECT_TEMPLATE.format("vehicle", 9.87, 1.23, "right", "not moving", "keep static"),
)
_SPEED_ACTIONS = ("maintain speed", "accelerate", "decelerate", "stop")
_LANE_ACTIONS = (
    *["keep lane"] * 2,
    "turn left",
    "turn right",
    "change to the left lane",
    "change to the right lane",
)

DEFAULT_PHRASES = tuple(
    f"{edge} {object_} {_DECISION_TEMPLATE.format(*decision)}"
    for edge, object_, decision in zip(
        itertools.cycle(_EDGE_SENTENCES),
        itertools.cycle(_OBJECT_SENTENCES),
        itertools.product(_SPEED_ACTIONS, _LANE_ACTIONS),
    )
)


# The proposer for free text. It looks up n-grams in a list of phrases, the prompt and the generated text.

NgramContext = tuple[int, ...]
NgramCounts = dict[NgramContext, dict[int, float]]

# Maps each context length to the pseudo-count reserved for backoff to shorter contexts.
_BACKOFF_COUNTS = {8: 0.1, 4: 0.3, 2: 1.0, 1: 2.0}
_START_CONTEXT: NgramContext = (-1,) * max(_BACKOFF_COUNTS)
_DIGIT_PLACEHOLDER = -2
# The weight of n-grams from the prompt and generated text, which reasoning repeats less often than the phrases.
_SEQUENCE_NGRAM_WEIGHT = 0.2
_MIN_BACKOFF_MASS = 0.03


class NgramTable:
    """The n-gram counts of a list of phrases. It is immutable, and therefore thread-safe."""

    def __init__(self, trie: NumberTokenTrie, phrases: Iterable[str]) -> None:
        self.trie = trie
        self._digit_ids = {token for digit in "0123456789" for token in trie.encode_cached(digit)}
        self.counts: NgramCounts = {}
        boundary_texts = set()
        for phrase in phrases:
            self.add_ngrams(self.counts, _START_CONTEXT, trie.encode(phrase + trie.end_of_turn))
            # A phrase may also follow another phrase, or be enclosed in the tags of explicit reasoning.
            head, tail = " ".join(phrase.split()[:3]), " ".join(phrase.split()[-3:])
            boundary_texts |= {f". {head}", THINK_START + head, f" {tail}{THINK_END}{ANSWER_START}["}
        for boundary_text in sorted(boundary_texts):
            self.add_ngrams(self.counts, _START_CONTEXT, trie.encode(boundary_text))

    def extend_context(self, context: NgramContext, token: int) -> NgramContext:
        """Returns `context` shifted by `token`. All digits map to one placeholder, so a phrase matches any number."""
        return (*context[1:], _DIGIT_PLACEHOLDER if token in self._digit_ids else token)

    def add_ngrams(
        self, counts: NgramCounts, context: NgramContext, tokens: Iterable[int], weight: float = 1.0
    ) -> NgramContext:
        """Adds `weight` to `counts` for each of `tokens` after `context`. Returns the context after the last token."""
        for token in tokens:
            for length in _BACKOFF_COUNTS:
                next_token_counts = counts.setdefault(context[-length:], {})
                next_token_counts[token] = next_token_counts.get(token, 0.0) + weight
            context = self.extend_context(context, token)
        return context


class NgramProposer:
    """A proposer for one text."""

    def __init__(self, ngram_table: NgramTable, prompt: str) -> None:
        self._ngram_table, self._prompt = ngram_table, prompt

    def __call__(self, generated: Sequence[int], max_nodes: int) -> DraftTree:
        if max_nodes <= 1 or not len(generated):
            return propose_root_only(generated, max_nodes)
        counts, context = self._fold_tokens(generated)
        tokens, parents = [generated[-1]], [0]
        frontier: list[tuple[float, int, int, NgramContext]] = []
        cost = -1.0
        while len(tokens) < max_nodes:
            for token, probability in _compute_next_token_probabilities(
                (self._ngram_table.counts, counts), context
            ).items():
                heappush(frontier, (cost * probability, len(tokens) - 1, token, context))
            if not frontier:
                break
            cost, parent, token, context = heappop(frontier)
            context = self._ngram_table.extend_context(context, token)
            tokens.append(token)
            parents.append(parent)
        return DraftTree(tokens, parents)

    @functools.cached_property  # Lazy: most answers have no reasoning, and never need the n-grams of the prompt.
    def _fold_tokens(self) -> IncrementalFold[tuple[NgramCounts, NgramContext]]:
        add_ngrams = functools.partial(self._ngram_table.add_ngrams, weight=_SEQUENCE_NGRAM_WEIGHT)

        def make_initial_state() -> tuple[NgramCounts, NgramContext]:
            counts: NgramCounts = {}
            add_ngrams(counts, _START_CONTEXT, self._ngram_table.trie.encode(self._prompt))
            return counts, _START_CONTEXT

        return IncrementalFold(make_initial_state, lambda state, token: (state[0], add_ngrams(*state, (token,))))


def _compute_next_token_probabilities(tables: Sequence[NgramCounts], context: NgramContext) -> dict[int, float]:
    """Returns the probability of each next token, backing off from longer to shorter contexts."""
    probabilities: dict[int, float] = {}
    remaining_mass = 1.0
    for length, backoff_count in _BACKOFF_COUNTS.items():
        key = context[-length:]
        matches = [item for table in tables if key in table for item in table[key].items()]
        mass_per_count = remaining_mass / (backoff_count + sum([count for _, count in matches]))
        for token, count in matches:
            probabilities[token] = probabilities.get(token, 0.0) + mass_per_count * count
        remaining_mass = mass_per_count * backoff_count
        if remaining_mass < _MIN_BACKOFF_MASS:
            break
    return probabilities
