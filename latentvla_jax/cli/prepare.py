"""`latentvla prepare`: converts datasets to records, validates data, mines hard scenes and writes sandbox logs."""

import argparse
import functools
import json
import os
import pathlib
from collections.abc import Callable, Sequence
from typing import Any

from latentvla_jax.cli.config_flags import parse_positive_int, parse_with_config
from latentvla_jax.utils.errors import InputError
from latentvla_jax.utils.sizes import parse_size

_ROW_FILES = ("roadwork", "impromptu", "apr1", "rows")
_QUESTION_FILES = {
    "drivelm": "a JSON file of DriveLM-nuScenes",
    "nuinstruct": "one of NuInstruct's annotation files",
    "surds": "a directory of the files that SURDS' script writes, such as 00_yaw_vqas.json",
}
_TEACHERS = {
    "features": "a vision model applied to each image, such as DINOv3",
    "geometry": "a vision model applied to the front frame",
    "dynamics": "a vision model applied to three future frames",
    "classes": "SAM 3",
    "depth": "a metric depth model",
}
_SOURCE_FLAGS = (
    "root",
    "split",
    "test_split",
    "maps",
    "version",
    "can_bus",
    "openlane",
    "omnidrive",
    "every_frame",
    "constant_command",
)
_ACTIONS = {
    "navsim": "NAVSIM or OpenScene logs",
    "nuscenes": "nuScenes tables",
    "roadwork": "a row file of ROADWork",
    "impromptu": "a row file of Impromptu",
    "apr1": "a row file of APR1",
    "rows": "any other row file",
    "drivelm": "DriveLM's questions",
    "nuinstruct": "NuInstruct's questions",
    "surds": "SURDS' questions",
    "omnidrive": "OmniDrive's questions, one sample per question",
    "check": "validate training data against a config, as training does",
    "hard": "list the scenes with a model's lowest PDMS, for data.hard_scenes",
    "sandbox": "write sandbox scenes in NAVSIM's layout, as example input",
}


def main(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    listing = "".join(f"  {name:10} {summary}\n" for name, summary in _ACTIONS.items())
    parser.epilog = f"{listing}\nEach has its own --help. See docs/datasets.md."
    parser.add_argument("action", choices=_ACTIONS)
    action = parser.parse_args(argv[:1] or ["--help"]).action
    parser = type(parser)(f"{parser.prog} {action}", description=_ACTIONS[action])
    run_action = {"check": _run_check, "hard": _run_hard, "sandbox": _run_sandbox}.get(
        action, functools.partial(_run_prepare, action)
    )
    print(json.dumps(run_action(parser, argv[1:]), indent=2))


def _add_source_flags(action: str, parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    if action in _ROW_FILES:
        add("--split", required=True, help="the training rows: a JSON array or JSON lines")
        add("--root", default="", help="the image root; default: the working directory, or else the file's directory")
        return
    if action == "navsim":
        add("--root", default=os.environ.get("OPENSCENE_DATA_ROOT"), help="default: $OPENSCENE_DATA_ROOT")
        add("--maps", help='nuPlan\'s maps; default: $NUPLAN_MAPS_ROOT, or else ROOT/maps. "" for none')
        add(
            "--constant_command",
            action="store_true",
            help="write MOVE FORWARD in every test prompt, as the OneVL paper does; default: the logged commands",
        )
        split = "the devkit's YAML file, such as train_test_split/navtrain.yaml, or a directory of navsim_logs"
    elif action in _QUESTION_FILES:
        root = "the images' directory; default: SPLIT/image" if action == "surds" else "contains nuScenes' samples/"
        add("--root", required=action != "surds", default="", help=root)
        split = _QUESTION_FILES[action]
    else:
        add("--root", required=True, help="contains samples/, maps/ and the tables' directory")
        add("--version", default="v1.0-trainval", help="the tables' directory; default: v1.0-trainval")
        add("--omnidrive", required=action == "omnidrive", default="", help="contains conv/, desc/, keywords/ or vqa/")
        split = "a list in the tables' splits.json, or all"
    add("--split", help=f"the split to write as records: {split}")
    add("--test_split", help="the split to write as test.jsonl, in the same format")
    if action != "surds":
        views = "the cameras that the prompt includes, such as front_left,front,front_right"
        add("--views", type=lambda names: [name.strip() for name in names.split(",")], default=(), help=views)
    if action in ("nuscenes", "omnidrive"):
        add("--can_bus", default="", help="the CAN bus expansion's can_bus directory")
    if action == "nuscenes":
        add("--openlane", default="", help="OpenLane-V2's subset B, which contains train/ and val/")
        add("--every_frame", action="store_true", help="include all key frames of both splits, for detection")
    if action in ("navsim", "nuscenes"):
        add("--all_cameras", action="store_true", help="store every camera's image, not only the prompt's")
        add("--bare_history", action="store_true", help="format history as in OneVL's training prompts")


def _add_teacher_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("teachers", "Arrays to store in the records. See docs/teachers.md.").add_argument
    for name, model in _TEACHERS.items():
        add(f"--{name}", metavar="MODEL", help=f"the directory or hub name of {model}")
    add("--teacher_arrays", metavar="DIRECTORY", help="precomputed arrays, as DIRECTORY/NAME/TOKEN.npy")
    add(
        "--teacher_input",
        metavar="WxH",
        type=parse_size,
        help="the input size of vision models; default: 1120x560",
    )
    add(
        "--grid_size", metavar="WxH", type=parse_size, help="of features, geometry and dynamics; default: the teacher's"
    )
    add(
        "--map_size",
        metavar="WxH",
        type=parse_size,
        help="of classes and depth; default: 1120x560, or the precomputed arrays' size",
    )


def _run_prepare(action: str, parser: argparse.ArgumentParser, argv: Sequence[str]) -> dict[str, Any]:
    _add_source_flags(action, parser)
    add = parser.add_argument
    add("--output", required=True, help="a new directory. Rerunning the command resumes it")
    add("--frame_tokenizer", help="a directory or hub name, codebook or none; default: BAAI/Emu3.5-VisionTokenizer")
    add("--reasoning", metavar="FILE", help="custom reasoning labels: rows with think_steps, and a token, id or images")
    add("--allow_missing_future", action="store_true", help="keep samples whose future frames are not on disk")
    add("--allow_shared_frames", action="store_true", help="allow frames that are in both splits")
    add("--workers", type=parse_positive_int, help="threads; default: one for each core, up to 16")
    add("--distributed", action="store_true", help="divide the shards among the hosts of a pod or cluster")
    add(
        "--num_hosts",
        type=parse_positive_int,
        help="divide the shards among this many jobs, such as a Slurm array",
    )
    add("--host_index", type=int, help="the index of this job, from 0 to --num_hosts - 1")
    _add_teacher_flags(parser)
    options = vars(parser.parse_args(argv))
    source = {key: options.pop(key) for key in _SOURCE_FLAGS if key in options}
    if source["root"] is None:
        parser.error("pass --root, or set OPENSCENE_DATA_ROOT")
    if not source["split"] and not source.get("test_split"):
        parser.error("pass --split, --test_split or both")
    if source.get("constant_command") and not source["test_split"]:
        parser.error("--constant_command changes only the test file, so it requires --test_split")

    from latentvla_jax.prepare.shard_writer import OutputDirectory
    from latentvla_jax.utils.files import resolve_path

    # Validate the flags before reading the dataset, which may take minutes.
    if source["root"] and not resolve_path(source["root"]).is_dir():
        raise InputError(f"--root should be a directory, got {source['root']}.")
    if options["reasoning"] and not resolve_path(options["reasoning"]).exists():
        raise InputError(f"--reasoning: file {options['reasoning']} does not exist.")
    OutputDirectory(options["output"]).check_usable()
    options |= _resolve_host_options(options.pop("distributed"), options["host_index"], options["num_hosts"])

    from latentvla_jax.prepare.run import prepare
    from latentvla_jax.prepare.teachers import TeacherOptions

    models = {name: model for name in _TEACHERS if (model := options.pop(name))}
    teacher_values = [options.pop(key) for key in ("teacher_arrays", "teacher_input", "grid_size", "map_size")]
    options["teachers"] = TeacherOptions(models, *teacher_values) if models or any(teacher_values) else None
    train, test = _read_splits(action, **source)
    return prepare(train=train, test=test, **options)


def _resolve_host_options(distributed: bool, host_index: int | None, num_hosts: int | None) -> dict[str, Any]:
    if (host_index is None) != (num_hosts is None) or (distributed and num_hosts):
        raise InputError("Pass --num_hosts and --host_index together, or else --distributed.")
    if num_hosts:
        return {}

    import jax

    from latentvla_jax.utils import distributed as distributed_module

    distributed_module.initialize_distributed(distributed)
    # Wait for all hosts: one that exits early terminates the others.
    return {"host_index": jax.process_index(), "num_hosts": jax.process_count(), "wait": True}


def _read_splits(
    action: str,
    root: str,
    split: str,
    test_split: str = "",
    every_frame: bool = False,
    constant_command: bool = False,
    **flags: Any,
) -> list:
    if action in _ROW_FILES:
        from latentvla_jax.data.readers.dataset import read_rows

        return [read_rows(split, root, None if action == "rows" else action), None]
    read: Callable[..., Any]
    if action in _QUESTION_FILES:
        from latentvla_jax.data.readers import questions

        read = functools.partial(getattr(questions, f"read_{action}"), root=root)
    elif action == "navsim":
        from latentvla_jax.data.readers.navsim import NavsimReader

        reader = NavsimReader(root, **flags)
        return [
            reader.read_dataset(split) if split else None,
            reader.read_test_dataset(test_split, constant_command) if test_split else None,
        ]
    else:
        from latentvla_jax.data.readers.nuscenes import NuScenesReader

        tables = NuScenesReader(root, **flags, splits=[name for name in (split, test_split) if name])
        read = tables.read_questions if action == "omnidrive" else tables.read_dataset
    options = {"every_frame": True} if every_frame else {}
    return [read(name, **options) if name else None for name in (split, test_split)]


def _run_check(parser: argparse.ArgumentParser, argv: Sequence[str]) -> dict[str, Any]:
    parser.add_argument("--strict", action="store_true", help="fail on warnings too")
    flags, config = parse_with_config(parser, argv)

    from latentvla_jax.prepare.validation import validate_config_data

    return validate_config_data(config, flags.strict)


def _run_hard(parser: argparse.ArgumentParser, argv: Sequence[str]) -> dict[str, Any]:
    add = parser.add_argument
    add("--model_path", required=True, help="an export or hub name of any model that plans in text")
    add("--data", required=True, help="the training data, as in data.train")
    add("--image_root", default="", help="as data.image_root")
    add("--metric_cache", default="", help="NAVSIM's, for these scenes; default: the annotations in the records")
    add("--output", required=True, help="a new text file. After an interruption, rerunning the command resumes it")
    add(
        "--share",
        type=float,
        default=24 / 85,
        help="the fraction of scenes to list; default: LaST-VLA's 24,000 in 85,000",
    )
    add("--plans", type=parse_positive_int, default=4, help="plans sampled per scene; default: 4")
    flags = parser.parse_args(argv)

    from latentvla_jax.driving.pdm.chunking import enable_cpu_backend
    from latentvla_jax.prepare.hard_examples import write_hard_scenes

    enable_cpu_backend()
    return write_hard_scenes(**vars(flags))


def _run_sandbox(parser: argparse.ArgumentParser, argv: Sequence[str]) -> dict[str, Any]:
    parser.add_argument("--output", required=True, help="a new local directory")
    parser.add_argument("--scenes", type=parse_positive_int, default=256, help="in train.yaml; default: 256")
    parser.add_argument("--test_scenes", type=parse_positive_int, default=16, help="in test.yaml; default: 16")
    flags = parser.parse_args(argv)
    if "://" in flags.output:
        parser.error("--output should be a local directory")

    from latentvla_jax.prepare.sandbox_logs import write_sandbox_logs

    root = pathlib.Path(flags.output).expanduser()
    write_sandbox_logs(root, flags.scenes, flags.test_scenes)
    return {"root": str(root), "split": str(root / "train.yaml"), "test_split": str(root / "test.yaml")}
