"""Opens result files, in this project's format and in the official OneVL format, and parses their plans."""

import codecs
import collections
import contextlib
import dataclasses
import json
import logging
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from etils import epath

from latentvla_jax.data.plausibility import check_answer
from latentvla_jax.data.row_file import MAX_ROW_BYTES, RowFile
from latentvla_jax.data.rows import ChatTurns, get_image_names, get_text_field, parse_ground_truth, parse_turns
from latentvla_jax.data.sample import ImageInput
from latentvla_jax.driving.scene import get_plan_error, is_plan_in_range
from latentvla_jax.evaluation.options import PROTOCOLS, PlanProtocol
from latentvla_jax.inference.result_writer import PARTIAL_SUFFIX
from latentvla_jax.tokenization.prompts import IMAGE_TAG, PromptFormat, detect_prompt_format
from latentvla_jax.tokenization.trajectory import (
    ANSWER_START,
    THINK_END,
    THINK_START,
    parse_waypoints,
    parse_waypoints_leniently,
)
from latentvla_jax.utils.errors import InputError, add_error_context
from latentvla_jax.utils.files import read_file, wrap_parse_errors

log = logging.getLogger(__name__)

# Prefilled text, which the official OneVL results omit.


def parse_recorded_answer(row: dict, prompt_format: PromptFormat) -> tuple[str, str, str]:
    """Returns the prompt, the assistant prefix and the generated text of a result row."""
    try:
        content, output = row["messages"][0]["content"], row["output_text"]
        prompt = content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
    except (KeyError, IndexError, TypeError, AttributeError):
        raise InputError("A result row needs `output_text` and a user turn in `messages`.") from None
    if not isinstance(output, str):
        raise InputError(f"The `output_text` of a result row must be a string, got {output!r}.")
    if ANSWER_START in output:
        return prompt, "", output
    if output.startswith(">"):
        return prompt, ANSWER_START.removesuffix(">"), output
    prefix = row.get("answer_prefix")
    if prefix is None:
        prefix = _infer_answer_prefix(output, str(row.get("GT")), prompt_format)
    return prompt, ANSWER_START + prefix, output


def has_prefilled_waypoints(output: str) -> bool:
    """Returns whether `output` follows prefilled ground-truth waypoints.

    The official OneVL code ends that prefix with a comma, so the model generates a space first.
    """
    return output.startswith(" [")


def infer_prefilled_brackets(output: str, depth: int = 1) -> str:
    """Returns the prefilled brackets, if `output` starts with a number that must be nested `depth` brackets deep."""
    match = re.match(r"\s*+(\[*+)\s*+[-+]?\d", output)
    return "[" * (depth - len(match[1])) if match and ANSWER_START not in output else ""


def _infer_answer_prefix(output: str, ground_truth: str, prompt_format: PromptFormat) -> str:
    """Returns the text that the official OneVL code prefilled, inferred from what is missing from `output`."""
    trajectory = prompt_format.trajectory
    prefilled_count = trajectory.points - output.count("[")
    target_points = parse_waypoints(ground_truth)
    if has_prefilled_waypoints(output) and prefilled_count > 0 and target_points is not None:
        return (
            "[" * trajectory.outer_brackets
            + ", ".join(map(trajectory.format_point, target_points[:prefilled_count]))
            + ","
        )
    return infer_prefilled_brackets(output, 1 + trajectory.outer_brackets)


# Result files of plans or replies.

NO_RESULT = "no result"
_MAX_WRAPPED_FILE_BYTES = 256 << 20
_WRAPPER_KEYS = ("predictions", "results")
_WRAPPER_KEY_PATTERN = re.compile(rf'"(?:{"|".join(_WRAPPER_KEYS)})"\s*+:'.encode())


class WrappedResultFile:
    """The `rows` under one `key` of a JSON object, with the interface of `RowFile`.

    The official OneVL `convert_to_eval.py` writes `{"predictions": [...]}`, and DriveLM's submission is
    `{"method": ..., "results": [...]}`.
    """

    def __init__(self, path: epath.Path, key: str, rows: Any) -> None:
        self.path, self._rows = path, rows
        if not (rows and isinstance(rows, list)):
            raise InputError(f"{path}: `{key}` should be a list of rows.")
        for index, row in enumerate(rows):
            if not isinstance(row, dict):
                raise InputError(f"{self.get_source_location(index)}: Each row of `{key}` should be an object.")

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self._rows[index]

    def get_source_location(self, index: int) -> str:
        return f"{self.path}, row {index + 1}"


ResultFile = RowFile | WrappedResultFile


def open_results(location: str) -> ResultFile:
    """Opens a file of rows, or a JSON object that has them under a key. Raises if `infer` has not finished it."""
    path = epath.Path(os.path.expanduser(location))
    output = os.fspath(path).removesuffix(PARTIAL_SUFFIX)
    if epath.Path(output + PARTIAL_SUFFIX).exists():
        # The partial file has only some rows, possibly of several models, and `output` is from an earlier run.
        hint = f", or delete {output}{PARTIAL_SUFFIX} to score the previous run" if epath.Path(output).exists() else ""
        raise InputError(f"infer has not finished {output}. Run the same infer command again{hint}.")
    is_single_object = path.exists() and not path.is_dir() and _is_single_object(path)
    return (_open_wrapped_results(path) if is_single_object else None) or RowFile(path)


def _is_single_object(path: epath.Path) -> bool:
    """Returns whether the file starts with a JSON object, and is not JSON Lines with several rows."""
    with path.open("rb") as file:
        head = file.read(MAX_ROW_BYTES).removeprefix(codecs.BOM_UTF8).strip()
    first_line, _, other_lines = head.partition(b"\n")
    if not other_lines or not head.startswith(b"{"):
        return head.startswith(b"{")
    try:
        json.loads(first_line)
    except (ValueError, RecursionError):
        return True
    return False


def _open_wrapped_results(path: epath.Path) -> WrappedResultFile | None:
    """Returns None if the object at `path` has none of `_WRAPPER_KEYS`, or is itself a result row."""
    with add_error_context(str(path)):
        content = read_file(path, _MAX_WRAPPED_FILE_BYTES)
    if not _WRAPPER_KEY_PATTERN.search(content):
        return None
    try:
        wrapper = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: File is not valid JSON ({error}).") from error
    keys = [key for key in _WRAPPER_KEYS if key in wrapper]
    if not keys or "output_text" in wrapper:
        return None
    key = next((key for key in keys if isinstance(wrapper[key], list)), keys[0])  # The other may contain metrics.
    return WrappedResultFile(path, key, wrapper[key])


def is_count(token: str) -> bool:
    """Returns whether `token` is a number. A NAVSIM token has 16 hexadecimal digits, which may all be decimal."""
    return bool(re.fullmatch(r"\d{1,15}(?:\.\d*)?", token))


def get_identifier(row: dict[str, Any], *keys: str) -> str:
    """Returns the value of the first of `keys` in `row` as a string, because some files have numeric ids."""
    return next((str(row[key]) for key in keys if row.get(key) is not None), "")


def strip_image_tags(prompt: str) -> str:
    return prompt.replace(IMAGE_TAG, "").strip()


def make_ground_truth_mismatch_error(result_location: str, test_location: str) -> InputError:
    """Returns the error for a result row whose `GT` differs from that of the test row it matches."""
    return InputError(
        f"{result_location} matches {test_location}, but their ground-truth answers differ. "
        "Check that the results were generated from this test set."
    )


def warn_about_failed_rows(
    path: str, noun: str, failures: Sequence[tuple[str, str]], unmatched_rows: Sequence[str]
) -> None:
    """Logs the numbers of unmatched, missing and failed results of the file `path`.

    Args:
        noun: "scene" or "question".
        failures: the name of each scene or question, and the reason its result failed or an empty string.
        unmatched_rows: the locations of the rows that match none of them.
    """
    if unmatched_rows:
        log.warning(
            "%d results match no %s and are not scored. First: %s", len(unmatched_rows), noun, unmatched_rows[0]
        )
    if missing := [name for name, failure in failures if failure == NO_RESULT]:
        log.warning(
            "%d of %d %ss have no result in %s, and count as failed. To score a subset, list it in --test_set_path. "
            "First: %s",
            *(len(missing), len(failures), noun, path, missing[0]),
        )
    if failed := [(name, failure) for name, failure in failures if failure not in ("", NO_RESULT)]:
        log.warning("%d results of %s failed. First: %s (%.200s)", len(failed), path, *failed[0])


# Plans.

_MAX_LATENCY_SECONDS = 1e6
_FUTURE_TEXT_KEY = "visual_decoder_explain"
_PLAN_KEYS = ("output_text", "response", "waypoints", "float_pred", "error")


@dataclasses.dataclass(frozen=True)
class SceneIdentity:
    """The fields of a row that identify its scene. Any field except `location` may be empty.

    Attributes:
        location: the file and row number, for error messages.
        images: the image paths exactly as the row has them.
        path_depth: the number of components of the first path below the directory common to the file's paths.
    """

    location: str
    token: str = ""
    id: str = ""
    images: tuple[str, ...] = ()
    prompt: str = ""
    path_depth: int = 1

    @property
    def has_identifier(self) -> bool:
        return bool(self.token or self.id or self.images)

    @property
    def name(self) -> str:
        return self.token or self.id or self.image_name or self.location

    @property
    def image_name(self) -> str:
        return os.path.splitext(split_path(self.images[-1])[-1])[0] if self.images else ""


@dataclasses.dataclass(frozen=True, eq=False)
class Prediction:
    """A model's output for one scene.

    Attributes:
        plan: [scored points, dims], or None with the reason in `failure`.
        lenient_waypoints: [any number, 2], the waypoints that the official OneVL script would score.
        output_shape: the shape of the waypoints that the model returned, even if it is invalid.
        prefilled_count: the number of ground-truth waypoints that were prefilled.
        read_future_text: reads the predicted frames' tokens, which are too large to keep in memory for every scene.
        future_images: those frames as `infer` decoded them.
        answer: the ground-truth answer if the row repeats it. `ground_truth` is its waypoints if it parses.
        read_row: reads the complete result row again.
    """

    identity: SceneIdentity
    plan: np.ndarray | None = None
    failure: str = NO_RESULT
    lenient_waypoints: np.ndarray | None = None
    output_shape: tuple[int, ...] = ()
    prefilled_count: int = 0
    text: str = ""
    reasoning: str = ""
    read_future_text: Callable[[], str] | None = None
    future_images: Sequence[ImageInput] = ()
    answer: str = ""
    ground_truth: np.ndarray | None = None
    latency: float = np.nan
    read_row: Callable[[], dict[str, Any]] = dict


def read_predictions(path: str, protocol: PlanProtocol, plan_source: str | None) -> tuple[list[Prediction], str]:
    """Returns the file's predictions and their plan source, "text" or "head". The default is text if there is any."""
    file = open_results(path)
    indices = range(len(file))

    def has_key(key: str) -> bool:
        return any(file[index].get(key) for index in indices)

    plan_source = plan_source or ("head" if not has_key("output_text") and has_key("float_pred") else "text")
    if plan_source == "head" and not has_key("float_pred"):
        raise InputError(f"--plans=head: No row of {path} has `float_pred`. Run infer with --float_head_type mlp.")
    omitted_count = protocol.prefix_length if protocol.prefix_length and _is_prefilled(file) else 0
    predictions = [_read_prediction(file, index, protocol, plan_source, omitted_count) for index in indices]
    _check_plan_shapes(path, predictions, protocol)
    return predictions, plan_source


def split_path(path: str) -> tuple[str, ...]:
    """Returns the components of a POSIX or Windows path, without "." and ".."."""
    return tuple(component for component in re.split(r"[/\\]", path) if component not in ("", ".", "..")) or ("",)


def _check_plan_shapes(path: str, predictions: Sequence[Prediction], protocol: PlanProtocol) -> None:
    """Raises if no plan is valid and most have the same other shape, which indicates a different benchmark."""
    shape, count = collections.Counter(prediction.output_shape for prediction in predictions).most_common(1)[0]
    if len(shape) != 2 or shape == protocol.shape or 2 * count <= max(len(predictions), 2):
        return
    if all(prediction.plan is None for prediction in predictions):
        actual, expected = "{} x {}".format(*shape), "{} x {}".format(*protocol.shape)
        benchmarks = " or ".join(name for name, other in PROTOCOLS.items() if other.shape == shape)
        hint = f" That shape matches --benchmark={benchmarks}." if benchmarks else ""
        raise InputError(f"Plans in {path} are {actual} numbers, but {protocol.name} scores {expected}.{hint}")


def _is_prefilled(file: ResultFile) -> bool:
    """Returns whether most outputs continue a prefix of waypoints.

    The official OneVL code does not record its prefix. It uses one for the whole file, so no row's length decides.
    """
    rows = (file[index] for index in range(len(file)))
    outputs = (row.get("output_text") or row.get("response") for row in rows if "answer_prefix" not in row)
    continues_prefix = [
        has_prefilled_waypoints(output) for output in outputs if isinstance(output, str) and "]" in output
    ]
    return 2 * sum(continues_prefix) > len(continues_prefix)


def _read_prediction(
    file: ResultFile, index: int, protocol: PlanProtocol, plan_source: str, omitted_count: int
) -> Prediction:
    row, location = file[index], file.get_source_location(index)
    with wrap_parse_errors(location):
        row = _normalize_plan_row(row)
        return dataclasses.replace(
            _parse_result_row(row, location, protocol, plan_source, omitted_count),
            read_future_text=(lambda: file[index][_FUTURE_TEXT_KEY]) if get_text_field(row, _FUTURE_TEXT_KEY) else None,
            future_images=[file.path.parent / str(name) for name in _get_list(row, "future_frames")],
            read_row=lambda: file[index],
        )


def _normalize_plan_row(row: dict[str, Any]) -> dict[str, Any]:
    """Returns a row of the official `convert_to_eval.py` or of LLaMA-Factory with `infer`'s keys, or else `row`."""
    if "pre_traj" in row or "gt_traj" in row:
        # The script only sets `pre_traj` in a template. The prompt, `output_text` and `latency` are another model's,
        # and `token` counts the tokens that it generated. The last of the template's images is the current frame.
        token, plan = get_identifier(row, "token"), row.get("pre_traj")
        return {
            "token": None if is_count(token) else token,
            "id": row.get("id"),
            "images": parse_turns(row).images[-1:] if row.get("messages") else [],
            "waypoints": parse_waypoints(plan) if isinstance(plan, str) else plan,
            "GT": row.get("gt_traj"),
        }
    if "predict" in row and not any(key in row for key in _PLAN_KEYS):
        text, label = get_text_field(row, "predict"), get_text_field(row, "label")
        return row | {"output_text": text, "answer_prefix": "", "labels": label}
    return row


def _parse_result_row(
    row: dict[str, Any], location: str, protocol: PlanProtocol, plan_source: str, omitted_count: int
) -> Prediction:
    if not any(key in row for key in _PLAN_KEYS):
        raise InputError(
            "Not a result row: expected `output_text`, `waypoints`, `float_pred`, `pre_traj` or `predict`."
        )
    identity = _parse_identity(row, location)
    _check_prompt_format(identity.prompt, protocol)
    text = get_text_field(row, "output_text") or get_text_field(row, "response")
    reasoning, think_end, _ = text.partition(THINK_END)
    answer = parse_ground_truth(row) or get_text_field(row, "labels")
    check_answer(answer, identity.prompt)
    prediction = Prediction(
        identity,
        text=text,
        reasoning=get_text_field(row, "decoder_explain") or (reasoning.replace(THINK_START, "") if think_end else ""),
        answer=answer,
        ground_truth=protocol.crop_to_horizon(parse_waypoints(answer)),
        latency=_parse_latency(row.get("latency")),
    )
    if row.get("error"):
        return dataclasses.replace(prediction, failure=str(row["error"]))
    if plan_source == "head":
        return _add_numeric_plan(dataclasses.replace(prediction, latency=np.nan), row.get("float_pred"), protocol)
    if "output_text" not in row and "response" not in row:
        return _add_numeric_plan(prediction, row.get("waypoints"), protocol)
    if "answer_prefix" in row:
        prediction = _add_text_plan(prediction, get_text_field(row, "answer_prefix"), 0, protocol)
    else:
        prediction = _add_text_plan(
            prediction, infer_prefilled_brackets(text.removeprefix(">")), omitted_count, protocol
        )
    # `waypoints` overrides the text, which may be in another encoding. The text still determines `prefilled_count`.
    if "waypoints" not in row or (row["waypoints"] is None and prediction.plan is None):
        return prediction
    prediction = dataclasses.replace(prediction, plan=None, lenient_waypoints=None)
    return _add_numeric_plan(prediction, row["waypoints"], protocol)


def _check_prompt_format(prompt: str, protocol: PlanProtocol) -> None:
    """Raises if `prompt` requests a trajectory that `protocol` cannot score."""
    prompt_format = detect_prompt_format(prompt)
    if not prompt_format or protocol.accepts_any_prompt:
        return
    can_crop = protocol.horizon and prompt_format.name in ("navsim", "sandbox")
    if (prompt_format.trajectory.points, prompt_format.trajectory.dims) != protocol.shape and not can_crop:
        name = prompt_format.name
        raise InputError(f"Prompt format is {name}, not {protocol.name}. Pass --benchmark={name}.")


def _add_numeric_plan(prediction: Prediction, values: Any, protocol: PlanProtocol) -> Prediction:
    waypoints = None
    with contextlib.suppress(TypeError, ValueError, OverflowError, IndexError):
        waypoints = protocol.crop_to_horizon(np.array(values, float))
    if waypoints is None or get_plan_error(waypoints, protocol.shape):
        failure = "the plan is not an array of {} x {} finite numbers in range".format(*protocol.shape)
        shape = () if waypoints is None else waypoints.shape
        return dataclasses.replace(prediction, failure=failure, output_shape=shape)
    plan = waypoints[protocol.prefix_length :]
    return dataclasses.replace(prediction, plan=plan, failure="", lenient_waypoints=plan[:, :2])


def _add_text_plan(prediction: Prediction, prefix: str, omitted_count: int, protocol: PlanProtocol) -> Prediction:
    """Parses `prefix` plus the output text. `omitted_count` waypoints were prefilled but appear in neither."""
    answer = prefix + prediction.text.removeprefix(">")  # `infer` prefills `<answer` without the closing bracket.
    point_count, dims = protocol.shape
    waypoints = protocol.crop_to_horizon(parse_waypoints(answer))
    unscored_count = protocol.prefix_length - omitted_count
    failure = get_plan_error(waypoints, (point_count - omitted_count, dims))
    plan = None if failure or waypoints is None else waypoints[unscored_count:]
    lenient_waypoints = None if plan is None else plan[:, :2]
    if plan is None and protocol.scores_partial_plans:
        points = parse_waypoints_leniently(answer)
        lenient_waypoints = (
            points[unscored_count:] if len(points) > unscored_count and is_plan_in_range(points) else None
        )
    return dataclasses.replace(
        prediction,
        plan=plan,
        failure=failure,
        lenient_waypoints=lenient_waypoints,
        output_shape=() if waypoints is None else (omitted_count + len(waypoints), waypoints.shape[1]),
        prefilled_count=omitted_count + prefix.count("]"),
    )


def _parse_identity(row: dict[str, Any], location: str) -> SceneIdentity:
    """Image paths come from the user turn, or else from `images` or `image`. They may be URLs, as none is opened."""
    turns = parse_turns(row) if row.get("messages") or row.get("conversations") else ChatTurns("", "", "", [])
    items = _get_list(row, "images") or _get_list(row, "image")
    listed: list[Any] = [
        item.get("path") if isinstance(item, dict) and not item.get("bytes") else item for item in items
    ]
    images = turns.images or (listed if all(isinstance(image, str) for image in listed) else get_image_names(row))
    paths = tuple(image.removeprefix("file://") for image in images)
    token, row_id = get_identifier(row, "token"), get_identifier(row, "id", "idx")
    prompt = turns.user or (row["prompt"] if isinstance(row.get("prompt"), str) else "")
    return SceneIdentity(location, token, row_id, paths, strip_image_tags(prompt))


def _parse_latency(value: Any) -> float:
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if 0 <= float(value) < _MAX_LATENCY_SECONDS:
            return float(value)
    return np.nan


def _get_list(row: dict[str, Any], key: str) -> list[Any]:
    value = row.get(key) or []
    return value if isinstance(value, list) else [value]
