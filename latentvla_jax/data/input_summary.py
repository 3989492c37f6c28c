"""Summarizes the image sizes, prompt formats and system turns of a dataset, as the settings of the same names."""

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from latentvla_jax.data.sample import Sample
from latentvla_jax.tokenization.prompts import get_prompt_format_name

ASPECT_RATIO_TOLERANCE = 0.02
"""The relative difference within which aspect ratios match. It allows for rounding, as in 854x480 for 16:9."""

MAX_IMAGE_SIZE_COUNT = 32
"""More combinations of image sizes than this are reduced to representative sizes."""

INPUT_SETTING_NAMES = ("image_sizes", "prompt_formats", "system_prompts")

_MAX_SYSTEM_PROMPT_COUNT = 8
_WIDTH_BUCKET_RATIOS = (1.1, 1.5, 2, math.inf)

type _RowSizes = tuple[tuple[int, int], ...]


@dataclasses.dataclass
class InputSummary:
    """The distinct inputs of the samples that were added."""

    size_counts: collections.Counter[_RowSizes] = dataclasses.field(default_factory=collections.Counter)
    prompt_formats: set[str] = dataclasses.field(default_factory=set)
    planning_system_prompts: set[str] = dataclasses.field(default_factory=set)
    question_system_prompts: set[str] = dataclasses.field(default_factory=set)

    def add_sample(self, sample: Sample, image_sizes: _RowSizes) -> None:
        if image_sizes:
            self.size_counts[image_sizes] += 1
        (self.question_system_prompts if sample.task else self.planning_system_prompts).add(sample.system)
        if not sample.task and (name := get_prompt_format_name(sample.prompt)):
            self.prompt_formats.add(name)

    def merge_summary(self, other: "InputSummary") -> None:
        self.size_counts.update(other.size_counts)
        self.prompt_formats |= other.prompt_formats
        self.planning_system_prompts |= other.planning_system_prompts
        self.question_system_prompts |= other.question_system_prompts

    def build_settings(self) -> dict[str, Any]:
        """Returns a JSON-serializable value for each of `INPUT_SETTING_NAMES`."""
        system_prompts = sorted(self.planning_system_prompts or self.question_system_prompts)
        image_sizes = _limit_image_sizes([sizes for sizes, _ in self.size_counts.most_common()])
        return {
            "image_sizes": [list(map(list, sizes)) for sizes in image_sizes],
            "prompt_formats": sorted(self.prompt_formats),
            "system_prompts": system_prompts[:_MAX_SYSTEM_PROMPT_COUNT] if any(system_prompts) else [],
        }


def _limit_image_sizes(image_sizes: Sequence[_RowSizes]) -> Sequence[_RowSizes]:
    """Exceeds `MAX_IMAGE_SIZE_COUNT` only if one size per aspect ratio does. The most common sizes come first."""
    selected = image_sizes
    for width_bucket_ratio in _WIDTH_BUCKET_RATIOS:
        if len(selected) > MAX_IMAGE_SIZE_COUNT:
            selected = _select_representative_sizes(image_sizes, width_bucket_ratio)
    return selected


def _select_representative_sizes(image_sizes: Sequence[_RowSizes], width_bucket_ratio: float) -> list[_RowSizes]:
    """Keeps the first size of each image count, image index, aspect ratio bucket and width bucket.

    All aspect ratios in a bucket are within `ASPECT_RATIO_TOLERANCE`, so each image matches its representative.
    """
    buckets_by_count: dict[int, list[dict[tuple[int, int], tuple[int, int]]]] = {}
    for sizes in image_sizes:
        view_buckets = buckets_by_count.setdefault(len(sizes), [{} for _ in sizes])
        for buckets, (width, height) in zip(view_buckets, sizes, strict=True):
            aspect_ratio_bucket = math.floor(math.log(width / height, 1 + 0.99 * ASPECT_RATIO_TOLERANCE))
            buckets.setdefault((aspect_ratio_bucket, math.floor(math.log(width, width_bucket_ratio))), (width, height))
    selected: list[_RowSizes] = []
    for view_buckets in buckets_by_count.values():
        columns = [list(buckets.values()) for buckets in view_buckets]
        selected += (tuple(column[row % len(column)] for column in columns) for row in range(max(map(len, columns))))
    return selected
