"""Evaluation examples with their ground truth, and the matching of predictions to them."""

import collections
import dataclasses
import functools
import os
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from latentvla_jax.data.rows import JsonDataSource, get_image_names
from latentvla_jax.data.sample import Sample
from latentvla_jax.data.sandbox import FUTURE_SIZE, FUTURE_TIMES, SandboxSamples
from latentvla_jax.driving.scene import get_plan_error
from latentvla_jax.evaluation.options import PlanProtocol
from latentvla_jax.evaluation.predictions import (
    Prediction,
    SceneIdentity,
    get_identifier,
    make_ground_truth_mismatch_error,
    split_path,
    strip_image_tags,
)
from latentvla_jax.sandbox.render import render
from latentvla_jax.tokenization.trajectory import parse_waypoints
from latentvla_jax.utils.errors import InputError


@dataclasses.dataclass(frozen=True, eq=False)
class EvalExample:
    """One scene of a test set.

    Attributes:
        ground_truth: the trajectory [points, dims], including the protocol's prefix; None if it is unknown.
        reasoning: the reasoning label, or empty.
        load_sample: returns the complete sample, which may be too large to keep in memory for every scene.
        log: the driving log that the scene belongs to, or empty if it is unknown.
    """

    identity: SceneIdentity
    ground_truth: np.ndarray | None
    reasoning: str
    load_sample: Callable[[], Sample]
    log: str = ""

    @property
    def name(self) -> str:
        return self.identity.name

    @functools.cached_property
    def repeat_key(self) -> Hashable:
        """A key that is equal for the rows of one scene with the same inputs and ground truth, whatever their ids."""
        identity = self.identity
        scene = (identity.token, identity.images) if identity.token or identity.images else self.name
        return scene, identity.prompt, self.ground_truth is not None and self.ground_truth.tobytes()


def parse_ground_truth(answer: str, location: str, protocol: PlanProtocol | None = None) -> np.ndarray:
    """Returns the waypoints [points, dims] of `answer`, cropped and validated by `protocol` if there is one."""
    return _validate_ground_truth(parse_waypoints(answer), location, protocol)


def make_examples_from_samples(samples: Sequence[Sample], protocol: PlanProtocol | None) -> list[EvalExample]:
    """Returns an example for each of `samples` that is not a question."""
    rows = samples.rows if isinstance(samples, JsonDataSource) else None
    return [
        _make_example(sample, functools.partial(samples.__getitem__, index), protocol, rows[index] if rows else None)
        for index in range(len(samples))
        if not (sample := samples[index]).task
    ]


def make_example_from_prediction(
    prediction: Prediction, protocol: PlanProtocol, image_roots: Sequence[str]
) -> EvalExample:
    """Returns the example that a result row describes. Each image is under the first of `image_roots` that has it."""
    identity = prediction.identity

    def load_sample() -> Sample:
        candidates = ([os.path.join(root, name) for root in image_roots] for name in identity.images)
        images = [next(filter(os.path.exists, paths), paths[0]) for paths in candidates]
        return Sample(identity.location, images, identity.prompt, prediction.answer, token=identity.token)

    ground_truth = None
    if prediction.answer:
        ground_truth = _validate_ground_truth(prediction.ground_truth, identity.location, protocol)
    return EvalExample(identity, ground_truth, "", load_sample)


def make_example_from_token(token: str, location: str) -> EvalExample:
    """Returns an example with no data except its token."""
    return EvalExample(SceneIdentity(location, token), None, "", lambda: Sample(location, (), "", token=token))


def regenerate_sandbox_example(example: EvalExample) -> EvalExample:
    """Regenerates the map, traffic and labels from the seed in a sandbox token. Other examples are unchanged."""
    match = re.fullmatch(r"sandbox-([0-9]{1,18})", example.identity.token)
    if not match:
        return example
    seed = int(match[1])
    samples = SandboxSamples(range(seed, seed + 1), None)  # type: ignore[arg-type]
    sample = samples[0]
    frames = [render(sample.scene, time=time, size=FUTURE_SIZE) for time in FUTURE_TIMES]
    sample = dataclasses.replace(sample, future=str, future_images=frames)  # Codes depend on the model's codebook.
    ground_truth = parse_ground_truth(sample.answer, sample.source_location)
    if example.ground_truth is not None and not np.array_equal(example.ground_truth, ground_truth):
        raise InputError(
            f"{example.identity.location}: Ground truth differs from that of {match[0]} in this version's sandbox."
        )
    return EvalExample(example.identity, ground_truth, sample.reasoning, lambda: sample)


def _validate_ground_truth(waypoints: np.ndarray | None, location: str, protocol: PlanProtocol | None) -> np.ndarray:
    waypoints = protocol.crop_to_horizon(waypoints) if protocol else waypoints
    if waypoints is None:
        raise InputError(f"{location}: Ground-truth answer is not a list of waypoints.")
    if protocol and get_plan_error(waypoints, protocol.shape):
        actual, expected = ("{} x {}".format(*shape) for shape in (waypoints.shape, protocol.shape))
        raise InputError(f"{location}: Ground truth ({actual}) is not a trajectory of {protocol.name} ({expected}).")
    return waypoints


def _make_example(
    sample: Sample, load_sample: Callable[[], Sample], protocol: PlanProtocol | None, row: dict[str, Any] | None
) -> EvalExample:
    """Only the sample's JSON `row`, if it has one, distinguishes a token from an id and a path from its root."""
    paths = tuple(os.fspath(image) for image in sample.images if isinstance(image, str | os.PathLike))
    if row:
        paths = tuple(name.removeprefix("file://") for name in get_image_names(row))
    token, row_id = (get_identifier(row, "token"), get_identifier(row, "id", "idx")) if row else (sample.token, "")
    ground_truth = parse_ground_truth(sample.answer, sample.source_location, protocol) if sample.answer else None
    if ground_truth is None and protocol and sample.scene and 0 < protocol.horizon <= len(sample.scene.future):
        # The frame is too near the end of its log for a complete answer, but its future covers the horizon.
        ground_truth = protocol.crop_to_horizon(sample.scene.future)
    identity = SceneIdentity(sample.source_location, token, row_id, paths, strip_image_tags(sample.prompt))
    return EvalExample(identity, ground_truth, sample.reasoning, load_sample, sample.log)


# Matches predictions to examples by token, image path or id, and never by row order alone.

_MAX_PATH_DEPTH = 12  # The number of trailing components of an image path that are compared.
_ROUNDING_TOLERANCE = 0.11  # The difference allowed between two programs' serializations of one trajectory.
_ABSOLUTE_PATH = re.compile(r"[/\\~]|\w++:")
_UNIQUE_FILENAME = re.compile(r"(?<![0-9a-f])(?!0{8})[0-9a-f]{16}")  # A hash or a timestamp, but no padded counter.


def replace_identity[Row: (EvalExample, Prediction)](row: Row, **fields: Any) -> Row:
    """Returns `row` with `fields` of its identity replaced."""
    return dataclasses.replace(row, identity=dataclasses.replace(row.identity, **fields))


def assign_path_depths[Row: (EvalExample, Prediction)](rows: Sequence[Row]) -> list[Row]:
    """Sets `path_depth` for the absolute image paths in one file's `rows`, whose common prefix is machine-specific."""
    paths = {
        index: split_path(row.identity.images[0]) for index, row in enumerate(rows) if _has_absolute_path(row.identity)
    }
    directories = [components[:-1] for components in paths.values()]
    prefix_length = len(os.path.commonprefix(directories))  # noqa: RUF071  Compares components, not characters.
    return [
        replace_identity(row, path_depth=len(paths[index]) - prefix_length) if index in paths else row
        for index, row in enumerate(rows)
    ]


def group_repeats(examples: Sequence[EvalExample]) -> list[list[int]]:
    """Returns the example indices of each distinct row, in order. A group has several if the test set repeats it."""
    groups: dict[Hashable, list[int]] = collections.defaultdict(list)
    for index, example in enumerate(examples):
        groups[example.repeat_key].append(index)
    return list(groups.values())


def match_predictions(
    predictions: Sequence[Prediction], examples: Sequence[EvalExample]
) -> tuple[list[Prediction], list[Prediction]]:
    """Returns a prediction for each example, a failed one if none matches, and the predictions that match none.

    A repeated example may have one prediction for each repeat. If it has fewer, the last one is used for the rest.
    """
    candidates: dict[int, list[tuple[int, Prediction]]] = collections.defaultdict(list)
    unmatched = []
    for prediction, match in zip(predictions, _find_matches(predictions, examples), strict=True):
        if match:
            candidates[match.example_index].append((match.priority, prediction))
        else:
            unmatched.append(prediction)
    matched = [Prediction(example.identity) for example in examples]
    for group in group_repeats(examples):
        if not (group_candidates := [candidate for index in group for candidate in candidates[index]]):
            continue
        top_priority = max(priority for priority, _ in group_candidates)
        best = [prediction for priority, prediction in group_candidates if priority == top_priority]
        unmatched += [prediction for priority, prediction in group_candidates if priority < top_priority]
        if len(best) > len(group):
            raise make_duplicate_result_error(best[0], best[len(group)])
        for position, index in enumerate(group):
            matched[index] = best[min(position, len(best) - 1)]
            _check_same_ground_truth(matched[index], examples[index])
    return matched, unmatched


def make_duplicate_result_error(first: Prediction, second: Prediction) -> InputError:
    return InputError(
        f"{first.identity.location} and {second.identity.location} are results for the same scene. "
        "Remove one, or pass a --test_set_path that repeats the scene."
    )


def _find_matches(predictions: Sequence[Prediction], examples: Sequence[EvalExample]) -> "list[_ExampleMatch | None]":
    """Returns the match of each prediction."""
    if _is_aligned_by_ground_truth(predictions, examples):
        return [_ExampleMatch(index, 0) for index in range(len(examples))]
    prediction_counts, example_counts = (
        {len(row.identity.images) for row in rows} - {0} for rows in (predictions, examples)
    )
    if prediction_counts.isdisjoint(example_counts):
        # One side has history frames. Its first image is then the current frame of an earlier scene.
        predictions = [replace_identity(row, images=row.identity.images[-1:]) for row in predictions]
        examples = [replace_identity(row, images=row.identity.images[-1:]) for row in examples]
    example_index = _ExampleIndex(examples)
    return [example_index.find_match(prediction.identity, prediction.ground_truth) for prediction in predictions]


def _is_aligned_by_ground_truth(predictions: Sequence[Prediction], examples: Sequence[EvalExample]) -> bool:
    """Returns whether rows without identifiers can be paired in order, with a ground truth to verify each pair."""
    return len(predictions) == len(examples) and all(
        not prediction.identity.has_identifier
        and prediction.ground_truth is not None
        and example.ground_truth is not None
        for prediction, example in zip(predictions, examples, strict=True)
    )


class _ExampleMatch(NamedTuple):
    example_index: int
    priority: int


class _ExampleIndex:
    """An index of examples by token, id, source location and every suffix of the first image's path."""

    def __init__(self, examples: Sequence[EvalExample]) -> None:
        self._examples = examples
        self._indices_by_key: dict[Hashable, list[int]] = collections.defaultdict(list)
        self._indices_by_tiebreaker: dict[Hashable, dict[Hashable, list[int]]] = {}
        for index, example in enumerate(examples):
            field_keys = [(field, getattr(example.identity, field)) for field in ("token", "id", "location")]
            for key in (*field_keys, *_iterate_suffix_keys(example.identity)):
                self._indices_by_key[key].append(index)

    def find_match(self, identity: SceneIdentity, ground_truth: np.ndarray | None) -> _ExampleMatch | None:
        """Returns the example that `identity` refers to. An id never takes priority over a token or an image."""
        keys: list[tuple[int, Hashable]] = [(_MAX_PATH_DEPTH + 1, ("token", identity.token))] if identity.token else []
        suffix_keys = list(_iterate_suffix_keys(identity))
        keys += [(len(key[1]), key) for key in suffix_keys]
        if identity.id and not identity.images:
            keys += [(0, ("id", identity.id)), (0, ("token", identity.id))]
        for priority, key in keys or [(0, ("location", identity.location))]:  # An anonymous row matches only itself.
            if not (indices := self._indices_by_key.get(key)):
                continue
            if key in suffix_keys and priority < _get_min_suffix_length(identity, self._examples[indices[0]].identity):
                continue
            index = indices[0] if len(indices) == 1 else self._break_tie(key, _make_tiebreakers(identity, ground_truth))
            token = self._examples[indices[0] if index is None else index].identity.token
            if identity.token and token and identity.token != token:
                return None
            if index is None:
                first, second = (self._examples[candidate].identity.location for candidate in indices[:2])
                raise InputError(
                    f"{identity.location} matches both {first} and {second}. Remove one, or give each a `token`."
                )
            return _ExampleMatch(index, priority)
        return None

    def _break_tie(self, key: Hashable, tiebreakers: Sequence[Hashable]) -> int | None:
        """Returns the index of the only distinct example with `key` that has one of `tiebreakers`, tried in order."""
        if key not in self._indices_by_tiebreaker:
            self._indices_by_tiebreaker[key] = collections.defaultdict(list)
            for index in self._indices_by_key[key]:
                example = self._examples[index]
                # `infer` uses the row index as the id of a row that has none.
                identity = dataclasses.replace(example.identity, id=example.identity.id or str(index))
                for tiebreaker in _make_tiebreakers(identity, example.ground_truth):
                    self._indices_by_tiebreaker[key][tiebreaker].append(index)
        candidates = [self._indices_by_tiebreaker[key].get(tiebreaker, []) for tiebreaker in tiebreakers]
        for indices in (*candidates, self._indices_by_key[key]):
            repeat_keys = (self._examples[index].repeat_key for index in indices)
            if indices and all(repeat_key == self._examples[indices[0]].repeat_key for repeat_key in repeat_keys):
                return indices[0]
        return None


def _iterate_suffix_keys(identity: SceneIdentity) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Yields the suffixes of the first image's path, longest first, because its prefix differs between machines."""
    components = split_path(identity.images[0])[-_MAX_PATH_DEPTH:] if identity.images else ()
    return (("image", components[start:]) for start in range(len(components)))


def _has_absolute_path(identity: SceneIdentity) -> bool:
    return bool(identity.images and _ABSOLUTE_PATH.match(identity.images[0]))


def _get_min_suffix_length(*identities: SceneIdentity) -> int:
    """Returns how many trailing components two paths of one image must share: every log may have a `front/0.png`."""
    paths = [split_path(identity.images[0]) for identity in identities]
    if _UNIQUE_FILENAME.search(paths[0][-1]):
        return 1
    relative_lengths = [
        len(path) for path, identity in zip(paths, identities, strict=True) if not _has_absolute_path(identity)
    ]
    depths = relative_lengths or [max(identity.path_depth for identity in identities)]
    return min(_MAX_PATH_DEPTH, *map(len, paths), *depths)


def _make_tiebreakers(identity: SceneIdentity, ground_truth: np.ndarray | None) -> list[Hashable]:
    """Returns the keys that distinguish rows with one identifier: their other inputs, then id, then ground truth."""
    inputs = (identity.prompt, *(split_path(image)[-1] for image in identity.images))
    return [inputs, (inputs, identity.id), (inputs, ground_truth is not None and ground_truth.tobytes())]


def _check_same_ground_truth(prediction: Prediction, example: EvalExample) -> None:
    recorded, expected = prediction.ground_truth, example.ground_truth
    if recorded is None or expected is None or recorded is expected:
        return
    if recorded.shape != expected.shape or np.abs(recorded - expected)[:, :2].max() > _ROUNDING_TOLERANCE:
        raise make_ground_truth_mismatch_error(prediction.identity.location, example.identity.location)
