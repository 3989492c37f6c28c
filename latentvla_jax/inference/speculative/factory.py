"""Creates the proposers of one model, whose draft tokens the decode loop verifies."""

import dataclasses
from collections.abc import Iterable

from tokenizers import Tokenizer

from latentvla_jax.inference.speculative.motion_model import forecast_from_prompt
from latentvla_jax.inference.speculative.ngram import DEFAULT_PHRASES, NgramProposer, NgramTable
from latentvla_jax.inference.speculative.number_trie import NumberTokenTrie
from latentvla_jax.inference.speculative.trajectory import DigitProposer, MotionSlotBuilder
from latentvla_jax.inference.speculative.tree import Proposer
from latentvla_jax.tokenization.encodings import DigitEncoding, MotionEncoding
from latentvla_jax.tokenization.prompts import PROMPT_FORMATS, PromptFormat, detect_prompt_format
from latentvla_jax.tokenization.trajectory import END_OF_TURN


class ProposerFactory:
    """A factory of proposers for one model. The factory is thread-safe; each sequence needs a separate proposer.

    Args:
        tokenizer: the model's tokenizer. Numbers are drafted well only if each digit is a separate token.
        phrases: reasoning that is typical of the model, as sentences or complete texts.
        end_of_turn: the text of the token that ends an assistant turn.
    """

    def __init__(self, tokenizer: Tokenizer, phrases: Iterable[str] = (), end_of_turn: str = END_OF_TURN) -> None:
        self._trie = NumberTokenTrie(tokenizer, end_of_turn)
        self._ngram_table = NgramTable(self._trie, (*DEFAULT_PHRASES, *phrases))

    def make_answer_proposer(
        self,
        prompt: str,
        assistant_prefix: str,
        prompt_format: PromptFormat | None,
        encoding: DigitEncoding | None = None,
    ) -> Proposer:
        """Returns a proposer for the rest of an assistant turn, including any reasoning.

        Args:
            prompt: the user's prompt, before `encoding` rewrites it.
            assistant_prefix: the prefilled start of the turn.
            prompt_format: if None, it is detected from `prompt`. Digits of an unknown format are drafted as text.
            encoding: the model's trajectory encoding. None means digits.
        """
        prompt_format = prompt_format or detect_prompt_format(prompt)
        if isinstance(encoding, MotionEncoding):
            # The forecast assumes nothing about the prompts of the "impromptu" format.
            return self._make_motion_proposer(
                prompt, assistant_prefix, prompt_format or PROMPT_FORMATS["impromptu"], encoding
            )
        if prompt_format is None:
            return self.make_text_proposer(prompt)
        forecast = forecast_from_prompt(prompt, prompt_format)
        return DigitProposer(
            self._trie, prompt_format.trajectory, forecast, assistant_prefix, self.make_text_proposer(prompt)
        )

    def make_text_proposer(self, prompt: str) -> Proposer:
        """Returns an n-gram proposer for free text, such as reasoning."""
        return NgramProposer(self._ngram_table, prompt)

    def _make_motion_proposer(
        self, prompt: str, assistant_prefix: str, prompt_format: PromptFormat, encoding: MotionEncoding
    ) -> Proposer:
        pose_format = dataclasses.replace(prompt_format.trajectory, points=encoding.points, dims=3)
        slots = MotionSlotBuilder(
            self._trie, encoding.vocabulary, encoding.format, pose_format, encoding.settings.motion_top_k
        )
        forecast = forecast_from_prompt(prompt, dataclasses.replace(prompt_format, trajectory=pose_format))
        return slots.make_proposer(forecast, assistant_prefix, self.make_text_proposer(prompt))
