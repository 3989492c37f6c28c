"""`Processor`: the host side of the plugin contract. It turns samples into arrays, in training and at inference."""

import dataclasses
import functools
import re
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from latentvla_jax.data.batch import Arrays, TokenArrayNames, pad_to_bucket
from latentvla_jax.data.images import make_placeholder_image, read_image_size
from latentvla_jax.data.processor import MAX_IMAGES
from latentvla_jax.data.row_validation import SampleReport, map_valid_items
from latentvla_jax.data.sample import ImageInput, Sample
from latentvla_jax.data.teachers import format_missing_teacher_error
from latentvla_jax.methods.trained_inputs import (
    infer_input_settings,
    read_image_sizes,
    select_image_sizes,
    select_system_prompt,
)
from latentvla_jax.tokenization.encodings import find_encoding
from latentvla_jax.tokenization.prompts import IMAGE_TAG, detect_prompt_format, get_prompt_format_name
from latentvla_jax.utils.cache import compute_digest, compute_json_digest
from latentvla_jax.utils.errors import InputError
from latentvla_jax.utils.files import get_file_stat
from latentvla_jax.weights.backbone import Backbone

MAX_PROMPT_TOKENS = 32_768
LOW_LATENCY_OPTIONS = {"min_step": 128, "preprocess_on_device": True}
"""Options of `build_inputs` for inference: resize on a GPU, and pad to fewer lengths so as to compile less often."""

_UNLABELED_REASONING_TOKENS = 1024
_ANSWER_STARTS = ("[1", "[-1", "[[1", "[[-1")


class AssistantPrefix(NamedTuple):
    """The prefilled start of the assistant's turn.

    Attributes:
        tokens, text: what is prefilled.
        healed_suffix: the rest of the requested prefix. It could merge with the next token, so the model generates it.
    """

    tokens: Sequence[int] = ()
    text: str = ""
    healed_suffix: str = ""


class EncodedPrompt(NamedTuple):
    """One sample, encoded for inference.

    Attributes:
        arrays: one example of the batch that `Method.prefill` receives.
        unavailable_outputs: the outputs and perception arrays that this sample cannot support. With "memory", the
            sample does not update the memory.
        answer_is_reasoning: the prompt asks the model to explain itself, so the answer is also the reasoning.
    """

    arrays: Arrays
    assistant_prefix: AssistantPrefix
    unavailable_outputs: frozenset[str] = frozenset()
    answer_is_reasoning: bool = False


class Processor:
    """Tokenizes, lays out and validates samples with NumPy. It never starts a JAX backend in a worker process.

    The class methods run before the tokenizer exists, so they take the settings as an argument.

    Attributes:
        token_array_names: the arrays of an example that length bucketing and the length statistics use.
        answer_is_trajectory: false if the generated text is a reply to a question and never a trajectory.
        backbone: the backbone, with the method's tokens added to its vocabulary.
        assets: the result of `compute_assets`.
        encoding: converts trajectories to and from text.
        chat: the backbone's tokenizer, chat template and image preprocessing.
    """

    token_array_names: ClassVar[TokenArrayNames] = TokenArrayNames(
        sequences=("tokens",), patches=("pixels",), counts=("length", "response_length")
    )
    answer_is_trajectory: ClassVar[bool] = True

    def __init__(self, backbone: Backbone, settings: Any, assets: Arrays | None = None) -> None:
        self.settings, self.assets = settings, assets or {}
        self.encoding = find_encoding(settings)(settings, self.assets)
        self.backbone = backbone.with_tokens(self.encoding.tokens, self.get_special_tokens(settings))
        self.chat = self.backbone.make_chat_processor(
            settings.min_pixels, settings.max_pixels, settings.max_tiles, settings.frame_size
        )

    def __reduce__(self) -> tuple[type, tuple]:
        """Worker processes construct their own instance from the same arguments."""
        return type(self), (self.backbone, self.settings, self.assets)

    # Before training.

    @classmethod
    def infer_settings(cls, samples: Sequence[Sample], assets: Arrays) -> dict[str, Any]:
        """Returns the settings that follow from a few training samples. The config overrides them."""
        prompts = [sample.prompt for sample in samples if not sample.task] or [samples[0].prompt]
        prompt_format = detect_prompt_format(prompts[0])
        has_fixed_views = len({prompt.count(IMAGE_TAG) for prompt in prompts}) == 1
        format_name = get_prompt_format_name(prompts[0]) if has_fixed_views or not prompt_format else prompt_format.name
        return infer_input_settings(samples, format_name) | {
            "prompt_format": format_name,
            "images_first": False,
            "phrases": sorted({sample.reasoning for sample in samples} - {""}),
        }

    @classmethod
    def compute_assets(cls, settings: Any, samples: Sequence[Sample]) -> Arrays:
        """Returns arrays computed from the training set, such as anchors or statistics. The export stores them."""
        order = np.random.default_rng(0).permutation(len(samples)).tolist()  # An encoding may stop reading early.
        shuffled = map_valid_items(samples.__getitem__, order)
        return find_encoding(settings).compute_assets(
            settings, (sample.answer for sample in shuffled if not sample.task)
        )

    @classmethod
    def get_special_tokens(cls, settings: Any) -> Sequence[str]:
        """Returns the tokens that the method adds to the vocabulary."""
        return ()

    @classmethod
    def get_tokenizer_texts(cls, settings: Any, sample: Sample) -> list[str]:
        """Returns the texts of `sample` on which a model without a pretrained tokenizer trains one."""
        return [sample.prompt.replace(IMAGE_TAG, ""), cls.format_response(settings, sample), sample.reasoning]

    @classmethod
    def complete_synthetic_sample(cls, settings: Any, sample: Sample) -> Sample:
        """Adds the method's other inputs and targets to a synthetic one-frame `sample`, for `memory` and benchmarks."""
        return sample

    # Sequences.

    @classmethod
    def get_response_prefix(cls, settings: Any) -> str:
        """Returns the text that starts every response, and is prefilled at inference."""
        return ""

    @classmethod
    def format_response(cls, settings: Any, sample: Sample) -> str:
        """Returns the assistant's turn for training."""
        reasoning = f"<think>{sample.reasoning}</think>" if settings.think else ""
        return f"{cls.get_response_prefix(settings)}{reasoning}<answer>{sample.answer}</answer>"

    def build_inputs(
        self, images: Sequence[ImageInput], prompt: str, response: Sequence[int], max_length: int, **options: Any
    ) -> Arrays:
        """Lays out one sequence with `ChatProcessor.build_inputs`. Training and inference both call it."""
        return self.chat.build_inputs(images, prompt, response, max_length, **options)

    def encode_example(self, sample: Sample, losses: Collection[str]) -> Arrays:
        """Returns the arrays that `Method.compute_losses` needs for `losses`.

        Arrays that a subclass adds arrive in `ModelInputs.extras`. Seed any randomness with `sample.augmentation_seed`.
        """
        sample = apply_encoding(self.encoding, sample)
        response = [*self.chat.encode_text(self.format_response(self.settings, sample)), *self.chat.end_of_turn_ids]
        arrays = self.build_inputs(
            sample.images, sample.prompt, response, self.settings.max_length, system=sample.system or None
        )
        return arrays | {"response": pad_to_bucket(response), "response_length": np.array(len(response), np.int32)}

    def count_response_tokens(self, sample: Sample) -> int:
        return len(self.chat.encode_text(self.format_response(self.settings, apply_encoding(self.encoding, sample))))

    def compute_max_new_tokens(self, samples: Sequence[Sample]) -> int:
        """Returns twice the token count of the longest ground-truth response in `samples`.

        Adds 1,024 if `settings.think` is set and any sample has no reasoning label.
        """
        has_unlabeled_reasoning = self.settings.think and not all(sample.reasoning for sample in samples)
        return 2 * max(map(self.count_response_tokens, samples)) + _UNLABELED_REASONING_TOKENS * has_unlabeled_reasoning

    # Inference.

    @property
    def answer_contains_reasoning(self) -> bool:
        """Whether the main decoder can generate the reasoning, as part of the "answer" output."""
        return self.settings.think

    def check_request(self, answer_prefix: str, question: str) -> None:
        """Raises if the method cannot use `answer_prefix` or `question` for any sample."""
        if question:
            raise InputError("This model does not accept a question in addition to its plan. Ask it in the prompt.")
        if answer_prefix and self.settings.think:
            raise InputError("This model generates its reasoning first, so it does not accept an answer_prefix.")
        if self.encoding.tokens and re.match(r"[\[\s-]*\d", answer_prefix):
            raise InputError("This model does not generate waypoints as digits, so answer_prefix cannot contain any.")

    def get_assistant_prefix(self, answer_prefix: str = "") -> AssistantPrefix:
        """Returns the start of the assistant's turn, up to and including `answer_prefix`."""
        think = self.settings.think
        text = self.get_response_prefix(self.settings) + ("" if think else f"<answer>{answer_prefix}")
        encoding = self.chat.tokenize(text)
        tokens = encoding.ids
        # Token healing: a final `>` may merge with what follows, so keep only the tokens that all continuations share.
        continuations = ("<think>",) if think else () if answer_prefix else _ANSWER_STARTS
        variants = [self.chat.encode_text(text + continuation) for continuation in continuations]
        while any(variant[: len(tokens)] != tokens for variant in variants):
            tokens.pop()
        end = encoding.offsets[len(tokens) - 1][1] if tokens else 0
        return AssistantPrefix(tokens, text[:end], text[end:])

    def encode_prompt(
        self, sample: Sample, answer_prefix: str = "", question: str = "", low_latency: bool = True
    ) -> EncodedPrompt:
        """Returns the inputs of `Method.prefill`. `low_latency` applies `LOW_LATENCY_OPTIONS`."""
        self.check_request(answer_prefix, question)
        prefix = self.get_assistant_prefix(answer_prefix)
        options = {"images_first": self.settings.images_first, "system": sample.system or None}
        options |= LOW_LATENCY_OPTIONS if low_latency else {}
        prompt = self.encoding.encode_prompt(sample.prompt)
        return EncodedPrompt(
            self.build_inputs(sample.images, prompt, prefix.tokens, MAX_PROMPT_TOKENS, **options), prefix
        )

    # Data validation.

    @property
    def needs_reasoning(self) -> bool:
        """Whether training is meaningless without reasoning labels."""
        return self.settings.think

    @property
    def required_teachers(self) -> Mapping[str, str]:
        """The teacher arrays that training needs, each named after its loss, with advice on how to train without it."""
        return {}

    def get_missing_labels(self, sample: Sample) -> dict[str, str]:
        """Maps each loss to which `sample` contributes nothing to the missing label, such as "`think_steps`".

        A stage is rejected if one of its losses has no label in any training sample.
        """
        return {name: f"the teacher array {name!r}" for name in self.required_teachers if name not in sample.teachers}

    def check_sample(self, sample: Sample) -> None:
        """Raises `InputError` for a target that a stage could not train on. It runs on every row, so keep it cheap."""

    def get_warnings(self, sample: Sample) -> dict[str, str]:
        """Returns what is usable in a valid sample but may be unintended, as a map from category to detail."""
        if self.needs_reasoning and not sample.reasoning and not sample.task:
            return {"the row has no reasoning label for this method to learn": "`think_steps` is empty"}
        return {}

    def get_consistency_keys(self, sample: Sample) -> dict[str, str]:
        """Returns a map from group to value. A sample is invalid if most samples of its group have another value."""
        return {}

    def validate_sample(self, sample: Sample, losses: Collection[str], is_held_out: bool = False) -> SampleReport:
        """Checks `sample` and encodes it for `losses`, with placeholder pixels so that no image is decoded.

        `is_held_out` marks a test sample, on which inference will run too.
        """
        if len(sample.images) <= MAX_IMAGES:  # `build_inputs` rejects more images without opening them.
            sample = dataclasses.replace(
                sample, images=[make_placeholder_image((*read_image_size(image), 3)) for image in sample.images]
            )
            if is_held_out:
                select_image_sizes(self.settings, read_image_sizes(sample))
                select_system_prompt(self.settings, sample)
        self.check_sample(sample)
        arrays = self.encode_example(sample, losses)
        return SampleReport(
            arrays,
            self.token_array_names,
            self.get_warnings(sample),
            self.get_consistency_keys(sample),
            read_image_sizes(sample),
        )

    @functools.cached_property
    def fingerprint(self) -> str:
        """A digest that changes whenever the results of `validate_sample` could, as when a plugin's file is edited."""
        files = [getattr(sys.modules.get(base.__module__), "__file__", "") for base in type(self).__mro__]
        code = [type(self).__qualname__, *(file and get_file_stat(file) for file in files)]
        assets = {name: compute_digest(array.tobytes()) for name, array in self.assets.items()}
        content = [code, dataclasses.asdict(self.settings), self.chat.fingerprint, assets]
        return compute_json_digest(content, default=str)


@dataclasses.dataclass(frozen=True)
class SampleValidator:
    """The function that data validation applies to every sample. Worker processes can unpickle it.

    Attributes:
        losses: the losses to encode each sample for.
        trained_losses: the losses that some stage trains, whose teacher arrays are required. None for held-out samples.
    """

    processor: Processor
    losses: tuple[str, ...]
    trained_losses: tuple[str, ...] | None = None

    def __call__(self, sample: Sample) -> SampleReport:
        for name, advice in self.processor.required_teachers.items():
            if name in (self.trained_losses or ()) and name not in sample.teachers:
                raise InputError(f"{format_missing_teacher_error(name)} Or {advice}.")
        return self.processor.validate_sample(sample, self.losses, is_held_out=self.trained_losses is None)

    @property
    def fingerprint(self) -> str:
        """The key under which the results of data validation are cached."""
        return compute_json_digest([self.processor.fingerprint, self.losses, self.trained_losses])


def apply_encoding(encoding: Any, sample: Sample) -> Sample:
    """Returns `sample` with its prompt and answer written in the trajectory `encoding`."""
    answer = sample.answer if sample.task else encoding.encode_answer(sample.answer, sample.augmentation_seed)
    return dataclasses.replace(sample, prompt=encoding.encode_prompt(sample.prompt), answer=answer)


def build_tokenizer_corpus(
    processor_class: type[Processor],
    settings: Any,
    assets: Arrays,
    samples: Iterable[Sample],
    template_texts: Sequence[str],
) -> list[str]:
    """Returns the text to train a tokenizer on: each sample's texts and `template_texts`, without added tokens."""
    encoding = find_encoding(settings)(settings, assets)
    added_tokens = (*encoding.tokens, *processor_class.get_special_tokens(settings), "\0")
    added_token_pattern = re.compile("|".join(map(re.escape, added_tokens)))
    return [
        piece
        for sample in map_valid_items(functools.partial(apply_encoding, encoding), samples)
        for text in (*processor_class.get_tokenizer_texts(settings, sample), *template_texts)
        for piece in added_token_pattern.split(text)
    ]
