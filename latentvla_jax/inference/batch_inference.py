"""The `infer` command: plans every row of a test file, and writes a result file."""

import collections
import contextlib
import dataclasses
import functools
import logging
import math
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tqdm

from latentvla_jax.data.rows import JsonDataSource, to_sample
from latentvla_jax.data.sample import Sample, group_sequences
from latentvla_jax.inference.frame_decoder import TokenizerLocation, load_frame_decoder
from latentvla_jax.inference.frame_files import write_future_frames
from latentvla_jax.inference.outputs import TOKEN_LIMIT_OPTIONS, OutputOptions
from latentvla_jax.inference.pipeline import check_batch_size, get_default_batch_size, iterate_plans
from latentvla_jax.inference.planner import Planner
from latentvla_jax.inference.request import Request
from latentvla_jax.inference.result_rows import AnswerPrefix, serialize_error, serialize_input, serialize_plan
from latentvla_jax.inference.result_writer import ResultRow, ResultWriter, check_not_same_file
from latentvla_jax.methods.capabilities import SupportsSequences
from latentvla_jax.methods.trained_inputs import check_prompt_format
from latentvla_jax.utils.cache import compute_json_digest
from latentvla_jax.utils.errors import InputError, add_error_context
from latentvla_jax.utils.files import get_file_stat
from latentvla_jax.utils.runtime import find_devices

log = logging.getLogger(__name__)

_SETTINGS_AFTER_0_3_0 = ("image_sizes", "prompt_template", "prompt_formats", "system_prompts", "untrained_components")


class _InputRow(NamedTuple):
    """A row of the test file. If it has an `error`, its sample is empty and belongs to no sequence.

    Attributes:
        result_keys: the keys of its result that do not depend on the model.
        digest: changes whenever the row or one of its images does.
    """

    sample: Sample
    result_keys: ResultRow
    digest: str
    error: str


def run_inference(
    model_path: str,
    test_set_path: str,
    output_path: str,
    options: OutputOptions,
    prefix: AnswerPrefix,
    *,
    question: str,
    image_base_path: str,
    device: str | None,
    batch_size: int | None,
    frame_tokenizer: TokenizerLocation,
    head_size: int | None,
    allow_other_prompts: bool = False,
    **planner_options: Any,
) -> None:
    """Validates every argument before it reads any weights.

    Args:
        head_size: the number of values that the regression head predicts.
        allow_other_prompts: whether to plan rows in a prompt format that the model was not trained on.
        planner_options: passed to `Planner.from_pretrained`.
    """
    check_not_same_file(output_path, test_set_path, "--test_set_path")
    if question and (options.reasoning or not options.answer):
        raise InputError("--question uses the row's only reply, so it excludes --decoder_explain and --head_only.")
    if batch_size is not None:
        check_batch_size(batch_size)
    writer, samples = ResultWriter(output_path), JsonDataSource(test_set_path, image_base_path)
    devices = find_devices(device)[: len(samples)]
    open_planner = functools.partial(
        Planner.from_pretrained, model_path, frame_tokenizer=None, preload=False, **planner_options
    )
    planners = _open_planners(open_planner, devices, head_size)
    planners[0].check_options(options)
    processor = planners[0].method.processor
    processor.check_request(prefix.example, question)
    # Frames are decoded last, on all devices and for reused rows too. Loading the tokenizer now reports errors early.
    frame_decoder = load_frame_decoder(frame_tokenizer, processor, devices) if options.future else None

    batch_size = batch_size or min(get_default_batch_size(planners[0]), len(samples))
    rows = plan_rows(
        planners,
        samples,
        writer,
        options,
        prefix,
        batch_size,
        question=question,
        allow_other_prompts=allow_other_prompts,
    )
    _log_summary(rows, writer.output_path)
    if options.future:
        updated_rows = {row["fingerprint"]: row for row in write_future_frames(rows, frame_decoder, writer.output_path)}
        writer.rows |= updated_rows
        writer.write_results(list(updated_rows))


def _open_planners(
    open_planner: Callable[..., Planner], devices: Sequence[Any], head_size: int | None
) -> list[Planner]:
    """Returns one planner for each device, or a single one if the model has memory."""
    first = open_planner(device=devices[0])
    # A size does not distinguish 6 x 2 from 4 x 3, so it is used only if it contradicts the model's settings.
    if head_size is not None and head_size != math.prod(getattr(first.method.settings, "waypoint_shape", ())):
        dims = 2 if head_size % 3 else 3
        if head_size <= 0 or head_size % dims:
            raise InputError(
                f"--float_head_output_dim={head_size} is not a number of (x, y, heading) or (x, y) values."
            )
        open_planner = functools.partial(open_planner, waypoint_shape=(head_size // dims, dims))
        first = open_planner(device=devices[0])
    return [first] if first.memory else [first, *(open_planner(device=device) for device in devices[1:])]


def plan_rows(
    planners: Sequence[Planner],
    samples: JsonDataSource,
    writer: ResultWriter,
    options: OutputOptions,
    prefix: AnswerPrefix,
    batch_size: int,
    transform_request: Callable[[int, Request], Request] = lambda index, request: request,
    question: str = "",
    allow_other_prompts: bool = True,
) -> list[ResultRow]:
    """Writes and returns a result row for every input row, including those that fail.

    Rows that `writer` already has are reused, and weights are loaded only if some row needs them. `transform_request`
    receives each row's index and request before it is planned.
    """
    planner, defaults = planners[0], planners[0].make_options()
    inputs = [_read_input_row(samples, index) for index in _show_progress(range(len(samples)), "Reading")]
    if not allow_other_prompts:
        for row in inputs:
            with add_error_context(row.sample.source_location):
                check_prompt_format(planner.method.settings, row.sample)
    # A model that plans with its head generates text only for the rows that ask a question.
    all_need_text = defaults.answer or question or (options.reasoning and planner.reasons_in_answer)
    needs_text = [bool(all_need_text or row.sample.task) for row in inputs]
    options = dataclasses.replace(
        options,
        answer=options.answer and any(needs_text),
        head=options.head or defaults.head,
        perception=options.perception or defaults.perception,
        profile=True,  # For `forward_latency`.
    )
    job_digest = _compute_job_digest(planner, batch_size, options, prefix, question)
    sequences = _group_dependent_rows(planner, [row.sample for row in inputs])
    fingerprints, pending = _find_pending_rows(job_digest, inputs, sequences, writer)

    def prepare_row(index: int) -> Request:
        sample, _, _, error = inputs[index]
        if error:
            raise InputError(error)
        with add_error_context(sample.source_location):
            request = planner.prepare_sample(sample, prefix.format_for_sample(sample), question)
        request = transform_request(index, request)
        if needs_text[index]:
            return request
        return dataclasses.replace(request, unavailable_outputs=request.unavailable_outputs | {"answer"})

    reused_count = sum(fingerprint in writer.rows for fingerprint in fingerprints)
    if (error := _find_error_if_all_fail(prepare_row, pending)) and not reused_count:
        raise InputError(f"Every row failed, so nothing was written. The first error: {error}")
    if reused_count:
        log.info("%d of %d rows are already planned with this model and these flags", reused_count, len(inputs))
    for path, backup_path in writer.get_backup_paths(fingerprints).items():
        log.warning("%s has results of another model, input or flag. It will be kept as %s", path, backup_path.name)
    if pending and not error:
        for device_planner in planners:
            device_planner.load_components(options)
        log.info("Planning %d rows. The first of each size is slow, because it is compiled", len(pending))

    with contextlib.closing(iterate_plans(planners, pending, prepare_row, options, batch_size)) as outcomes:
        for index, outcome in zip(tqdm.tqdm(pending, unit="plan", disable=not pending), outcomes, strict=True):
            if fingerprints[index] in writer.rows:
                continue
            if isinstance(outcome, InputError):
                log.warning("%s", outcome)
                result = serialize_error(outcome)
            else:
                result = serialize_plan(outcome) | {"answer_prefix": prefix.format_for_sample(inputs[index].sample)}
            writer.add_row(inputs[index].result_keys | result | {"fingerprint": fingerprints[index]})
    return writer.write_results(fingerprints)


def _read_input_row(samples: JsonDataSource, index: int) -> _InputRow:
    row, sample, error_message = {}, None, ""
    try:
        row = samples.rows[index]
        sample = to_sample(row, samples.rows.get_source_location(index), samples.image_root)
    except InputError as error:
        error_message = str(error)
    image_stats = sample and [(str(image), get_file_stat(str(image))) for image in sample.images]
    # Release 0.3.0 dropped the system turn, so its result for such a row must not be reused.
    digest = _compute_short_digest(index, row, image_stats, *([sample.system] if sample and sample.system else []))
    retained = dataclasses.replace(sample, future=str) if sample else Sample("", (), "")  # Future frames are large.
    return _InputRow(retained, serialize_input(row, index, sample), digest, error_message)


def _compute_job_digest(
    planner: Planner, batch_size: int, options: OutputOptions, prefix: AnswerPrefix, question: str
) -> str:
    """Returns the digest of everything besides the row that a result depends on.

    Result files store it in each `fingerprint`. The keys must stay the same, or files of earlier releases would be
    planned again, so an option that was added later is omitted while it has its default value.
    """
    option_values = dataclasses.asdict(options)
    option_values = {name: value for name, value in option_values.items() if value or name not in ("latents", "seed")}
    prefix_values = {"text": prefix.text, "points": prefix.waypoint_count}
    return _compute_short_digest(_describe_planner(planner), batch_size, option_values, prefix_values, question)


def _describe_planner(planner: Planner) -> list[Any]:
    """Returns everything about `planner` that a result depends on, including its latency."""
    method, directory = planner.method, planner.method.backbone.directory
    settings = dataclasses.asdict(method.settings)
    options = (
        {name: value for name, value in settings.items() if value or name not in _SETTINGS_AFTER_0_3_0},
        planner.generator.draft_nodes,
        planner.int8,
        planner.device.device_kind,
    )
    return [directory and directory.compute_fingerprint(), method.name, method.dtype.name, *options]


def _group_dependent_rows(planner: Planner, samples: Sequence[Sample]) -> list[list[int]]:
    """Returns groups of row indices in which each result depends on those before it. Without memory, all are single."""
    if not planner.memory:
        return [[index] for index in range(len(samples))]
    sequences = [sequence.tolist() for sequence in group_sequences((sample.log, sample.time) for sample in samples)]
    if isinstance(planner.method.processor, SupportsSequences):
        planner.method.processor.check_sequences(samples, sequences)
    return sequences


def _find_pending_rows(
    job_digest: str, inputs: Sequence[_InputRow], sequences: Sequence[list[int]], writer: ResultWriter
) -> tuple[list[str], list[int]]:
    """Returns each row's fingerprint and the rows to plan. A sequence is replayed to restore its memory."""
    fingerprints, pending = [""] * len(inputs), []
    for sequence in sequences:
        previous = job_digest
        for index in sequence:
            previous = fingerprints[index] = _compute_short_digest(previous, inputs[index].digest)
        missing = [position for position, index in enumerate(sequence) if fingerprints[index] not in writer.rows]
        pending += sequence[: missing[-1] + 1] if missing else []
    return fingerprints, pending


def _find_error_if_all_fail(prepare_row: Callable[[int], Request], indices: Sequence[int]) -> str:
    """Returns the first row's error if no row can be prepared, or else an empty string."""
    first_error = ""
    for index in _show_progress(indices, "Looking for a valid row"):
        try:
            prepare_row(index)
            return ""
        except InputError as error:
            first_error = first_error or str(error)
    return first_error


def _log_summary(rows: Sequence[ResultRow], output_path: os.PathLike) -> None:
    failed_count = sum("error" in row for row in rows)
    unparsed_count = sum(row["waypoints"] is None for row in rows) - failed_count
    log.info(
        "Wrote %d rows to %s: %d failed, %d more have no waypoints",
        len(rows),
        output_path,
        failed_count,
        unparsed_count,
    )
    for output, count in collections.Counter(output for row in rows for output in row.get("cut_off", ())).items():
        option = TOKEN_LIMIT_OPTIONS[output]
        log.warning("In %d rows the %s is truncated: see `cut_off`. --%s raises the limit", count, output, option)


def _show_progress(indices: Sequence[int], description: str) -> Any:
    return tqdm.tqdm(indices, description, unit="row", delay=2, leave=False)


def _compute_short_digest(*content: Any) -> str:
    return compute_json_digest(content, sort_keys=True)[:24]
