"""`latentvla infer`, with the flags of the official OneVL code's `infer_onevl.py`."""

import argparse
import logging
import os
from collections.abc import Sequence

log = logging.getLogger(__name__)

# Flags of the official OneVL code that are ignored, because the model directory has the decoders and their vocabulary.
_IGNORED_FLAGS = (
    "c_thought",
    "c_thought_visual",
    "aux_model_path",
    "visual_aux_model_path",
    "visual_aux_tokenizer_path",
)
# Switches of the inference scripts in the official training repository, each with what is always done here.
_ALWAYS_ON_FLAGS = {
    "add_assistant_prefix": "the latent block and the answer tag are prefilled",
    "use_original_vocab": "the latent markers are plain text, not added tokens",
    "use_all_subtokens": "the auxiliary decoders read every token of the latent markers",
    "use_separate_visual_latent_tokens": "each auxiliary decoder reads only its own latent markers",
}
_PATH_FLAGS = ("model_path", "test_set_path", "output_path", "from_results", "image_base_path", "frame_tokenizer")
_FORWARDED_FLAGS = (
    "allow_other_prompts",
    "question",
    "image_base_path",
    "device",
    "batch_size",
    "dtype",
    "draft_nodes",
    "int8",
    "method",
)


def _add_flags(parser: argparse.ArgumentParser) -> None:
    add_flag, boolean_flag = parser.add_argument, argparse.BooleanOptionalAction
    add_flag("--model_path", help="an export, a finished run, a released OneVL directory or a hub name")
    add_flag(
        "--method", help="the method of a plain model directory: explicit_cot or answer_only. An export records it"
    )
    add_flag("--test_set_path", help="a JSON array or JSON lines")
    add_flag("--output_path", required=True, help="the JSON array of results")
    add_flag("--from_results", help="instead of a model and a test set: render the future frames of this result file")
    add_flag("--image_base_path", default="", help="default: the working directory, then the test file's directory")
    add_flag("--device", help="cpu, cuda:0, tpu:1, ...; default: all local devices")
    add_flag("--dtype", help="bfloat16 or float32; default: the one that the model was trained in")
    add_flag("--int8", action="store_true", help="8-bit weights and activations: faster on a CPU, and less accurate")
    add_flag("--batch_size", type=int, help="rows decoded together; default: 4 on an accelerator, 1 on a CPU")
    add_flag(
        "--draft_nodes",
        type=int,
        help="draft tokens verified per pass, 1 disables speculative decoding; default: by device",
    )
    add_flag("--answer_prefix", help="text prefilled after <answer>; default: none, or [ with --prefix_k")
    add_flag("--prefix_k", type=int, default=0, help="ground-truth waypoints to prefill (5 in the ROADWork protocol)")
    add_flag(
        "--max_new_tokens", type=int, help="default: the model's max_length; 1024 for a benchmark's bare trajectory"
    )
    add_flag("--num_latent", type=int, help="default: the model's, 2 if it is a released one")
    add_flag("--num_latent_vis", "--num_latent-vis", type=int, help="default: the model's, 4 if it is a released one")
    add_flag("--decoder_explain", action=boolean_flag, default=False, help="also decode the reasoning")
    add_flag("--max_explain_tokens", type=int, help="default: the model's max_length")
    add_flag(
        "--visual_decoder_explain", action=boolean_flag, default=False, help="also decode and render the future frames"
    )
    add_flag(
        "--frame_tokenizer",
        default="auto",
        help="renders the frames: a directory, a hub name or none; default: Emu3.5's",
    )
    add_flag("--max_visual_tokens", type=int, help="default: what the frames need; less means free decoding")
    add_flag(
        "--free_visual_decoding",
        action="store_true",
        help="decode frames without their grammar, as the official OneVL code does",
    )
    add_flag("--aux_visual_condition", action=boolean_flag, help="default: on, as in training")
    add_flag("--visual_aux_visual_condition", action=boolean_flag, help="default: on, as in training")
    add_flag(
        "--post_norm_states",
        action=boolean_flag,
        help="for a checkpoint trained by the official OneVL code under transformers 5",
    )
    add_flag("--float_head_type", choices=("mlp", "none"), default="none", help="mlp: also output float_pred")
    add_flag("--float_head_output_dim", type=int, help="default: the model's, 24 if it is a released one")
    add_flag("--head_only", action="store_true", help="plan with the MLP head and decode no answer")
    add_flag("--question", default="", help="a question that an early-exit model also answers for every row")
    add_flag("--keep_image_size", action="store_true", help="do not resize images to the size of the training images")
    add_flag(
        "--allow_other_prompts", action="store_true", help="plan rows in a format that the model was not trained on"
    )
    for name in _ALWAYS_ON_FLAGS:
        add_flag(f"--{name}", nargs="?", const="true", default="true", help=argparse.SUPPRESS)
        add_flag(f"--no-{name}", dest=name, action="store_const", const="false", help=argparse.SUPPRESS)
    for name in _IGNORED_FLAGS:
        add_flag(f"--{name}", help=argparse.SUPPRESS)


def main(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    _add_flags(parser)
    flags = parser.parse_args(argv)
    for name, behavior in _ALWAYS_ON_FLAGS.items():
        if (value := getattr(flags, name)).lower() not in ("true", "1"):
            parser.error(f"--{name}={value} is not supported: {behavior}, as for the released models")
    for name in (name for name in _PATH_FLAGS if getattr(flags, name)):
        setattr(flags, name, os.path.expanduser(getattr(flags, name)))
    if flags.from_results:
        if flags.model_path or flags.test_set_path or flags.frame_tokenizer == "none":
            parser.error(
                "--from_results requires a frame tokenizer, and cannot be combined with --model_path or --test_set_path"
            )
        from latentvla_jax.inference.frame_files import decode_result_file
        from latentvla_jax.utils.runtime import initialize_backend

        initialize_backend(flags.device)
        decode_result_file(flags.from_results, flags.output_path, flags.frame_tokenizer, flags.device)
    elif flags.model_path and flags.test_set_path:
        _run_inference(flags)
    else:
        parser.error("--model_path and --test_set_path are required, unless --from_results is given")


def _run_inference(flags: argparse.Namespace) -> None:
    from latentvla_jax.inference.batch_inference import run_inference
    from latentvla_jax.inference.outputs import OutputOptions
    from latentvla_jax.inference.result_rows import AnswerPrefix
    from latentvla_jax.utils.runtime import initialize_backend

    initialize_backend(flags.device)
    for name in (name for name in _IGNORED_FLAGS if getattr(flags, name)):
        log.info("--%s is ignored: the decoders and their vocabulary come from --model_path", name)
    output_options = OutputOptions(
        answer=not flags.head_only,
        head=flags.head_only or flags.float_head_type == "mlp",
        reasoning=flags.decoder_explain,
        future=flags.visual_decoder_explain,
        max_new_tokens=flags.max_new_tokens,
        max_explain_tokens=flags.max_explain_tokens,
        max_visual_tokens=flags.max_visual_tokens,
        free_visual_decoding=flags.free_visual_decoding,
    )
    settings = {
        "num_latent": flags.num_latent,
        "num_latent_vis": flags.num_latent_vis,
        "language_condition": flags.aux_visual_condition,
        "visual_condition": flags.visual_aux_visual_condition,
        "post_norm_states": flags.post_norm_states,
        "image_sizes": () if flags.keep_image_size else None,
    }
    run_inference(
        flags.model_path,
        flags.test_set_path,
        flags.output_path,
        output_options,
        AnswerPrefix(flags.answer_prefix, flags.prefix_k),
        frame_tokenizer=None if flags.frame_tokenizer == "none" else flags.frame_tokenizer,
        head_size=flags.float_head_output_dim,
        **{name: getattr(flags, name) for name in _FORWARDED_FLAGS},
        **{name: value for name, value in settings.items() if value is not None},
    )
