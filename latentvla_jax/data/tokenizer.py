"""Trains a small text tokenizer for randomly initialized models."""

from collections.abc import Iterable

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

_SPECIAL_TOKEN_NAMES = ("endoftext", "im_start", "im_end", "vision_start", "vision_end", "image_pad", "video_pad")

# Each digit is one token, as in Qwen's tokenizer. Markers, tags and separators may each merge into one token, which
# keeps a small model's sequences short.
_PRETOKENIZER_PATTERN = r"<\|[\w -]+\|>\n?|</?[a-z]+>|\d|\]?, \[?-?(?=\d)|\[+-?| ?\p{L}+|\s|."


def train_tokenizer(
    texts: Iterable[str], vocab_size: int = 500, pretokenizer_pattern: str = _PRETOKENIZER_PATTERN
) -> Tokenizer:
    """Trains a byte-level BPE tokenizer with at most `vocab_size` entries, excluding the special tokens."""
    tokenizer = Tokenizer(models.BPE())
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(pretokenizer_pattern), "isolated"), byte_level]
    )
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=vocab_size, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.add_special_tokens([f"<|{name}|>" for name in _SPECIAL_TOKEN_NAMES])
    return tokenizer
