"""Fixtures that these tests share with another directory."""

from tests.fixtures.tokenization import load_rows, navsim_rows, proposer_factory, qwen_tokenizer, small_tokenizer  # noqa: F401
