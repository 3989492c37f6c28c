"""Readers of question-answering datasets on nuScenes images: DriveLM, NuInstruct and SURDS."""

import dataclasses
import itertools
import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from latentvla_jax.data.readers.dataset import Dataset, Part
from latentvla_jax.data.row_file import RowFile
from latentvla_jax.data.sample import SURDS_PAIRED_TASKS, SURROUND_VIEWS, ImageInput, Sample
from latentvla_jax.tokenization.prompts import IMAGE_TAG, format_view_captions
from latentvla_jax.tokenization.trajectory import to_finite_array
from latentvla_jax.utils.cache import compute_json_digest
from latentvla_jax.utils.errors import InputError
from latentvla_jax.utils.files import glob_paths, read_json, resolve_path, wrap_parse_errors

log = logging.getLogger(__name__)

_FRAMES_PER_PART = 16
_DRIVELM_CATEGORIES = ("perception", "prediction", "planning", "behavior")  # In the order of DriveLM's question ids.
# Keyed by the word in the file name, as in 03_dis_vqas.json. In paired tasks, consecutive rows form pairs.
_SURDS_TASKS = {
    "yaw": "yaw",
    "xy2d": "pixel",
    "depth": "depth",
    "dis": "distance",
    "lr": "left_right",
    "fb": "front_behind",
}


def read_drivelm(path: str, root: str) -> Dataset:
    """Reads the DriveLM-nuScenes JSON file `path`. The images are in `root`/samples."""
    return _group_into_dataset(_parse_drivelm(path, os.fspath(resolve_path(root))), path, root)


def _parse_drivelm(path: str, root: str) -> Iterator[Sample]:
    with wrap_parse_errors(path):
        scenes = read_json(resolve_path(path)).items()
        frames = [(scene, *frame) for scene, fields in scenes for frame in fields["key_frames"].items()]
    for scene, token, frame in frames:
        with wrap_parse_errors(frame_location := f"{path}, frame {token}"):
            views, name = _resolve_view_paths(frame["image_paths"], root), f"{scene}_{token}"
            if unknown_categories := sorted(frame["QA"].keys() - _DRIVELM_CATEGORIES):
                raise InputError(f"`QA` should have {', '.join(_DRIVELM_CATEGORIES)}, not {unknown_categories[0]!r}.")
            pairs = [(category, pair) for category in _DRIVELM_CATEGORIES for pair in frame["QA"].get(category, ())]
        for index, (category, pair) in enumerate(pairs):
            with wrap_parse_errors(location := f"{frame_location}, question {index + 1}"):
                # The challenge's validation file has no replies.
                question, reply = get_required_text(pair, "Q"), get_required_text(pair, "A") if pair.get("A") else ""
                with wrap_parse_errors("`tag`"):
                    tags = {"tags": [int(tag) for tag in pair["tag"]]} if "tag" in pair else {}
            reference = tags | {"frame": name, "index": index}
            yield make_multiview_question(
                location, f"{name}_{index}", f"drivelm/{category}", views, question, reply, reference
            )


def read_nuinstruct(path: str, root: str) -> Dataset:
    """Reads the NuInstruct annotation file `path`. Each sample uses the last frame of its clip.

    The dataset's cameras c0 to c5 are `SURROUND_VIEWS`, in that order. Revision 0 had the front camera first.
    """
    samples = _parse_nuinstruct(RowFile(path), os.fspath(resolve_path(root)))
    return dataclasses.replace(_group_into_dataset(samples, path, root), revision=1)


def _parse_nuinstruct(rows: RowFile, root: str) -> Iterator[Sample]:
    for index in range(len(rows)):
        row, source_location = rows[index], rows.get_source_location(index)
        with wrap_parse_errors(source_location):
            task, question, reply = (get_required_text(row, key) for key in ("task", "Question", "Answer"))
            # The dataset's README uses the first key, and other readers the second.
            clip = row.get("img_path") or row["img_paths"]
            views, token = _resolve_view_paths(clip[-1], root), f"{task}_{row['qa_id']}_{index}"
        yield make_multiview_question(source_location, token, f"nuinstruct/{task}", views, question, reply)


def read_surds(directory: str, root: str = "") -> Dataset:
    """Reads the question files that SURDS' script wrote to `directory`. `root` defaults to `directory`/image."""
    root = root or os.fspath(resolve_path(directory) / "image")
    samples: list[Sample] = []
    missing_patterns = []
    for word, task in _SURDS_TASKS.items():
        paths = glob_paths(directory, f"*{word}_vqas.json")
        if len(paths) > 1:
            raise InputError(f"{directory} has two files of one task: {paths[0].name} and {paths[1].name}.")
        if not paths:
            missing_patterns.append(f"*{word}_vqas.json")
        samples += [
            sample for path in paths for sample in _parse_surds(RowFile(path), task, os.fspath(resolve_path(root)))
        ]
    if samples and missing_patterns:
        log.warning("%s has no %s, so the SURDS score will cover fewer tasks", directory, " or ".join(missing_patterns))
    return _group_into_dataset(samples, f"{directory} (a directory of files such as 00_yaw_vqas.json)", root)


def _parse_surds(rows: RowFile, task: str, root: str) -> Iterator[Sample]:
    image = ""
    for index in range(len(rows)):
        row, source_location = rows[index], rows.get_source_location(index)
        with wrap_parse_errors(source_location):
            previous_image, image = image, os.path.join(root, _get_path_suffix(get_required_text(row, "image_path"), 1))
            reference: dict[str, Any] = {}
            if task in SURDS_PAIRED_TASKS:
                if image != previous_image if index % 2 else index == len(rows) - 1:
                    raise InputError(
                        f"Task {task} requires pairs of questions on one image, but this question is unpaired."
                    )
                reference["pair"] = f"{task}_{index // 2}"
            if task == "pixel":
                width, height = map(int, get_required_text(row, "image_pixel").split("x"))
                box = to_finite_array(row["obj_bbox"], (4,), "`obj_bbox`").tolist()
                reference |= {"box": box, "image_size": [width, height]}
            prompt, reply = IMAGE_TAG + get_required_text(row, "prompt"), get_required_text(row, "answer")
        yield Sample(
            source_location, [image], prompt, reply, token=f"{task}_{index}", task=f"surds/{task}", reference=reference
        )


def make_multiview_question(
    source_location: str,
    token: str,
    task: str,
    views: Mapping[str, ImageInput],
    question: str,
    reply: str,
    reference: Mapping[str, Any] | None = None,
) -> Sample:
    """Returns a question sample whose prompt includes and names each image of `views`."""
    prompt, images = format_view_captions(list(views)) + question, list(views.values())
    return Sample(
        source_location, images, prompt, reply, token=token, views=views, task=task, reference=reference or {}
    )


def get_required_text(fields: Mapping[str, Any], key: str) -> str:
    if not isinstance(text := fields[key], str) or not text.strip():
        raise InputError(f"`{key}` should be text, not {text!r:.40}.")
    return text


def _resolve_view_paths(paths: Mapping[str, str], root: str) -> dict[str, str]:
    """Returns the path of each view under `root`.

    The stored paths are machine-specific, so only their last two components are used.
    """
    return {
        name: os.path.join(root, "samples", _get_path_suffix(get_required_text(paths, f"CAM_{name.upper()}"), 2))
        for name in SURROUND_VIEWS
    }


def _get_path_suffix(path: str, count: int) -> str:
    return "/".join(re.split(r"[/\\]+", path)[-count:])


def _group_into_dataset(samples: Iterable[Sample], source: str, root: str) -> Dataset:
    """Returns `samples` as a dataset, grouped by frame so that records store each frame's images once."""
    samples_by_frame: dict[tuple, list[Sample]] = {}
    for sample in samples:
        samples_by_frame.setdefault(tuple(sample.images), []).append(sample)
    if not samples_by_frame:
        raise InputError(f"Found no questions in {source}.")
    groups, parts = list(samples_by_frame.values()), []
    for start in range(0, len(groups), _FRAMES_PER_PART):
        part = list(itertools.chain(*groups[start : start + _FRAMES_PER_PART]))
        content = [
            (s.token, s.prompt, s.answer, s.reference, [os.path.basename(str(i)) for i in s.images]) for s in part
        ]
        parts.append(Part(compute_json_digest(content), part.copy))
    return Dataset(parts, needs_tokenizer=False, inputs={"--root": str(resolve_path(root))})
