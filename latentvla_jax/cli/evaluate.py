"""`latentvla evaluate`."""

import argparse
import json
import logging
import os
from collections.abc import Sequence

from latentvla_jax.evaluation.evaluate_files import evaluate_files
from latentvla_jax.evaluation.evaluators import EVALUATORS
from latentvla_jax.evaluation.options import EvaluationOptions
from latentvla_jax.utils.sizes import parse_size

_INPUT_PATH_FLAGS = ("test_set_path", "image_base_path", "metric_cache", "similarity_model", "frame_tokenizer")


def _add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--benchmark", required=True, choices=EVALUATORS)
    add("--results", required=True, nargs="+", action="extend", help="result files; others are compared with the first")
    add("--test_set_path", help="the scenes to score; default: those of --metric_cache, or else of the results")
    add("--image_base_path", help="default: the working directory, or else the file's directory")
    add("--plans", choices=("text", "head"), help="default: text, unless a file has only the MLP head's plans")
    add("--image_size", type=parse_size, metavar="WxH", help="ROADWork's frame size; default: read from each image")

    add = parser.add_argument_group("PDMS and EPDMS").add_argument
    add("--metric_cache", help="NAVSIM's metric cache directory")
    add("--scorer_version", help="navsim: v1.1 (default), or v1.0 as in the OneVL paper; navsim_v2: v2.2")
    add("--traffic", help="the traffic policy; only log replay is implemented")
    add("--two_stage", action="store_true", help="v2's two-stage scoring, which is not implemented")

    add = parser.add_argument_group("explanations").add_argument
    add("--similarity_model", help="a cross-encoder's directory or hub name, such as BAAI/bge-reranker-v2-m3")
    add("--judge_url", help="an OpenAI-compatible endpoint, which is sent both texts, and for plans the frame")
    add("--judge_model", help="the model name to send to the endpoint")
    add("--judge_key_env", metavar="VARIABLE", help="the environment variable with its API key; default: no key")
    add("--frame_tokenizer", help="Emu3.5's vision tokenizer, or an export trained in the sandbox")

    add = parser.add_argument_group("outputs").add_argument
    add("--per_sample", metavar="FILE.csv", help="the scores of each scene")
    add("--report", metavar="DIR", help="the directory for index.html, a self-contained page")
    add("--report_cases", type=int, help="the number of worst scenes in the report; default: 24")
    add("--submission", metavar="FILE", help="NAVSIM's v1 plans (.pkl), nuScenes' detections or DriveLM's replies")
    add("--stand_still", action="store_true", help="submit a stationary plan for each scene that has no plan")
    for name in ("team_name", "authors", "email", "institution", "country", "method_name"):
        add(f"--{name}", help="for --submission")


def main(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    _add_flags(parser)
    flags = vars(parser.parse_args(argv))
    # urllib3's warnings can quote the judge's response, which may echo the API key.
    logging.getLogger("urllib3").setLevel(logging.ERROR)
    flags |= {name: os.path.expanduser(flags[name]) for name in _INPUT_PATH_FLAGS if flags[name]}
    options = EvaluationOptions(**{name: value for name, value in flags.items() if value is not None})
    evaluate_files(options, lambda summary: print(json.dumps(summary, indent=2), flush=True))
