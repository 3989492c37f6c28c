"""`latentvla benchmark`: parses the flags, runs one benchmark and prints its JSON report."""

import argparse
import functools
import importlib.util
import json
import os
import pathlib
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from latentvla_jax.cli.config_flags import parse_positive_int, parse_with_overrides
from latentvla_jax.utils.errors import InputError
from latentvla_jax.utils.files import check_writable, resolve_path, write_atomically

_BENCHMARKS_WITH_OVERRIDES = {"train", "grpo", "compile"}
_PATH_FLAGS = (
    "frame_directory",
    "image_base_path",
    "image_root",
    "metric_cache",
    "model_path",
    "output_path",
    "results",
    "rows",
    "test_set_path",
    "tokenizer",
)


def _add_flags(parser: argparse.ArgumentParser) -> None:
    subparsers = parser.add_subparsers(dest="name", required=True)
    latency = subparsers.add_parser("latency", help="one plan at a time")
    throughput = subparsers.add_parser("throughput", help="a complete test file")
    passes = subparsers.add_parser("passes", help="decoder passes for recorded answers; needs no model")
    weights = subparsers.add_parser("weights", help="write a directory of random weights, to time loading")
    accuracy = subparsers.add_parser(
        "accuracy", help="the effect of bf16, speculative decoding and int8 on a model's ADE"
    )
    accuracy.add_argument("--model_path", required=True)
    accuracy.add_argument("--test_set_path", required=True)
    accuracy.add_argument("--image_base_path", default="")
    for subparser in (latency, throughput, passes, weights):
        subparser.add_argument(
            "--tokenizer", help="a model directory or hub name; default: the test data's, if it fits the model"
        )
    for subparser in (latency, throughput, passes):
        subparser.add_argument("--benchmark", default="navsim", help="the format of the recorded answers")
        subparser.add_argument("--results", help="a result file to replay; default: the test data's, if present")
        subparser.add_argument(
            "--scenes",
            type=parse_positive_int,
            help="replay this many evenly spaced scenes; default: 200, or 2 on a CPU; all for passes",
        )
        subparser.add_argument("--draft_nodes", type=parse_positive_int, help="default: by device; 64 for passes")
    for subparser in (latency, throughput, weights):
        subparser.add_argument(
            "--size", default="4b", help="of the random weights: 4b, 2b, toy, internvl-2b, qwen2.5-7b, ..."
        )
        subparser.add_argument("--dtype", choices=("bfloat16", "float32"), default="bfloat16")
    for subparser in (latency, throughput):
        subparser.add_argument("--model_path", help="a model to time instead of random weights")
        subparser.add_argument(
            "--layers", type=parse_positive_int, help="truncate the random decoder and vision tower to this depth"
        )
        subparser.add_argument("--image_size", default="1920x1080")
        subparser.add_argument(
            "--frame_directory",
            help="JPEG frames for scenes without an image file; default: the test data's, if present",
        )
        subparser.add_argument("--device", help="cpu, cuda:0, ...")
        subparser.add_argument("--int8", action="store_true", help="as in infer")
        subparser.add_argument("--peer", action="store_true", help="also time transformers")
    latency.add_argument(
        "--modes",
        default="onevl,head,answer_only,explicit,coconut,codi,sim_cot",
        help="any of these (default: %(default)s), and the explanations: reasoning, future",
    )
    latency.add_argument(
        "--configs",
        nargs="+",
        metavar="SPEC",
        help="in place of --modes and --size: each '[LABEL=]CONFIG:PRESET [KEY=VALUE ...]', at its own size",
    )
    latency.add_argument("--repeats", type=parse_positive_int, help="timed plans; default: one per scene")
    throughput.add_argument("--rows", type=parse_positive_int, help="default: one per scene and accelerator")
    throughput.add_argument("--batch_size", type=parse_positive_int, help="default: that of infer")
    weights.add_argument("--output_path", required=True)

    train = subparsers.add_parser("train", help="each stage's step; takes --config.KEY=VALUE")
    train.add_argument("--stages", default="pretrain,stage0,stage1,stage2,head")
    train.add_argument("--size", choices=("4b", "2b", "toy"), default="4b", help="of the random weights")
    train.add_argument("--layers", type=parse_positive_int, help="of each decoder; default: 9, or 2 on a CPU")
    train.add_argument("--vision_layers", type=parse_positive_int, help="default: all, or 2 on a CPU")
    train.add_argument(
        "--vocabulary", type=parse_positive_int, help="vocabulary size; default: the real sizes, or 16,000 on a CPU"
    )
    train.add_argument("--image_size", default="1920x1080")
    train.add_argument("--steps", type=parse_positive_int, help="timed steps; default: 5, or 1 on a CPU")
    train.add_argument("--peer", action="store_true", help="also time transformers")
    train.add_argument("--compile_only", action="store_true", help="fill the compilation cache, and time nothing")

    precompile = subparsers.add_parser(
        "compile", help="fill the compilation cache for `train`; takes --config.KEY=VALUE"
    )
    precompile.add_argument("--config", required=True)

    grpo = subparsers.add_parser("grpo", help="the phases of a GRPO step; takes --config.KEY=VALUE")
    grpo.add_argument("--config", required=True, help="with --config.init_from, a model that has learned to plan")
    grpo.add_argument("--steps", type=parse_positive_int, default=5, help="timed steps")

    clustering = subparsers.add_parser("clustering", help="learning a motion vocabulary")
    clustering.add_argument(
        "--trajectories", type=parse_positive_int, default=120_000, help="the number of synthetic trajectories"
    )

    data = subparsers.add_parser("data", help="the input pipeline, data validation and startup")
    data.add_argument("--rows", help="a training file; default: the test data's, if present")
    data.add_argument("--image_root", default="")
    data.add_argument("--tokenizer", help="a model directory or hub name; default: the test data's, if present")
    data.add_argument(
        "--startup_rows",
        type=parse_positive_int,
        nargs="*",
        default=(10_000, 100_000),
        help="row counts at which startup is timed; default: 10000 100000. Validating a million takes many minutes",
    )
    data.add_argument("--peer", action="store_true", help="also time transformers' processor")

    scorer = subparsers.add_parser("scorer", help="NAVSIM's scorer")
    scorer.add_argument("--metric_cache", help="default: the test data's, if present")
    scorer.add_argument("--plans", type=parse_positive_int, default=16, help="for each scene")
    scorer.add_argument("--peer", action="store_true", help="add the official scorer's recorded speed")

    for subparser in subparsers.choices.values():
        subparser.add_argument("--report_path", help="also write the JSON report to this file, after each measurement")


def _find_test_data(*names: str) -> str | None:
    path = pathlib.Path(os.environ.get("LATENTVLA_TEST_DATA", "../shared/data"), *names)
    return str(path) if path.exists() else None


def _expand_path_flags(flags: argparse.Namespace) -> None:
    """Expands `~`, which the shell leaves unchanged in `--flag=~/path`."""
    for name in _PATH_FLAGS:
        if isinstance(value := getattr(flags, name, None), str):  # The --rows of `throughput` is a count.
            setattr(flags, name, os.path.expanduser(value))


def _accepts_qwen_tokenizer(size: str) -> bool:
    """Whether the model of --size has Qwen's vocabulary, as every family but SmolVLM does."""
    from latentvla_jax.training.aot_compile import MODEL_SIZES

    return size in MODEL_SIZES and MODEL_SIZES[size][1]["model_type"] != "idefics3"


def _set_test_data_defaults(flags: argparse.Namespace) -> None:
    if "tokenizer" in flags and ("size" not in flags or _accepts_qwen_tokenizer(flags.size)):
        flags.tokenizer = flags.tokenizer or _find_test_data("tiny_onevl")
    if "results" in flags:
        file_name = "navtest/released_results_200.json" if flags.benchmark == "navsim" else "released_results.json"
        flags.results = flags.results or _find_test_data(flags.benchmark, file_name)
    if "frame_directory" in flags:
        if flags.frame_directory and not any(pathlib.Path(flags.frame_directory).glob("*.jpg")):
            raise InputError(f"--frame_directory={flags.frame_directory} contains no .jpg file.")
        flags.frame_directory = flags.frame_directory or _find_test_data("navsim", "frames")


def _run_passes_benchmark(flags: argparse.Namespace) -> dict[str, Any]:
    from latentvla_jax.benchmarks.inference import benchmark_passes
    from latentvla_jax.benchmarks.workload import read_recordings, select_evenly_spaced
    from latentvla_jax.tokenization.prompts import find_prompt_format
    from latentvla_jax.weights.backbone import read_tokenizer
    from latentvla_jax.weights.model_directory import ModelDirectory

    prompt_format = find_prompt_format(flags.benchmark)
    if not flags.results or not flags.tokenizer:
        raise InputError("benchmark passes requires --results and --tokenizer.")
    recordings = read_recordings(flags.results, prompt_format)
    recordings = select_evenly_spaced(recordings, flags.scenes or len(recordings))
    return benchmark_passes(
        recordings, prompt_format, read_tokenizer(ModelDirectory(flags.tokenizer)), flags.draft_nodes or 64
    )


def _iterate_reports(
    flags: argparse.Namespace, overrides: Mapping[str, str], start_time: float
) -> Iterator[dict[str, Any]]:
    """Runs the benchmark `flags.name`, and yields its report after each measurement."""
    from latentvla_jax.training.config import load_config
    from latentvla_jax.utils.runtime import initialize_backend

    if flags.name in ("latency", "throughput", "accuracy", "weights"):
        initialize_backend(getattr(flags, "device", None))
    match flags.name:
        case "latency":
            from latentvla_jax.benchmarks.inference import benchmark_config_latency, benchmark_latency

            yield from benchmark_config_latency(flags) if flags.configs else benchmark_latency(flags, start_time)
        case "throughput":
            from latentvla_jax.benchmarks.inference import benchmark_throughput

            yield from benchmark_throughput(flags)
        case "weights":
            from latentvla_jax.benchmarks.inference import write_random_model

            yield write_random_model(flags)
        case "passes":
            yield _run_passes_benchmark(flags)
        case "accuracy":
            from latentvla_jax.benchmarks.inference import benchmark_accuracy
            from latentvla_jax.data.rows import JsonDataSource

            yield benchmark_accuracy(flags.model_path, JsonDataSource(flags.test_set_path, flags.image_base_path))
        case "train":
            from latentvla_jax.benchmarks.training import benchmark_training

            yield from benchmark_training(flags, overrides)
        case "compile":
            from latentvla_jax.benchmarks.precompile import make_trainer_from_config, precompile_training

            yield precompile_training(functools.partial(make_trainer_from_config, load_config(flags.config, overrides)))
        case "grpo":
            from latentvla_jax.benchmarks.training import benchmark_grpo

            yield benchmark_grpo(load_config(flags.config, overrides), flags.steps)
        case "data":
            from latentvla_jax.benchmarks.data import benchmark_input_pipeline

            rows_path = flags.rows or _find_test_data("navsim", "train.jsonl")
            yield benchmark_input_pipeline(
                rows_path, flags.image_root, flags.tokenizer, startup_rows=flags.startup_rows, peer=flags.peer
            )
        case "scorer":
            from latentvla_jax.benchmarks import scorer

            if not (cache_directory := flags.metric_cache or _find_test_data("pdm", "v1", "cache")):
                raise InputError("benchmark scorer requires --metric_cache, a directory of NAVSIM metric caches.")
            initialize_backend("cpu")  # The scorer always runs on the CPU.
            yield scorer.benchmark_scorer(cache_directory, flags.plans, peer=flags.peer)
        case "clustering":
            from latentvla_jax.benchmarks import data

            yield data.benchmark_clustering(flags.trajectories)


def main(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    start_time = time.perf_counter()
    _add_flags(parser)
    if _BENCHMARKS_WITH_OVERRIDES & {*argv[:1]}:
        flags, overrides = parse_with_overrides(parser, argv)
    else:
        flags, overrides = parser.parse_args(argv), {}
    requires_torch = getattr(flags, "peer", False) and flags.name != "scorer"
    if requires_torch and not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise InputError('--peer requires PyTorch and transformers: pip install ".[peer]"')
    _expand_path_flags(flags)
    _set_test_data_defaults(flags)
    if report_path := flags.report_path and resolve_path(flags.report_path):
        check_writable(report_path.parent)

    for report in _iterate_reports(flags, overrides, start_time):
        text = json.dumps(report, indent=2)
        if report_path:
            write_atomically(report_path, text + "\n")
    print(text)
