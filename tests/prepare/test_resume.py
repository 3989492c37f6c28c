import dataclasses
import json
import os
import shutil

import numpy as np
import pytest
from PIL import Image

from latentvla_jax.data.images import read_pixels
from latentvla_jax.data.readers.dataset import read_rows
from latentvla_jax.data.sources import open_samples
from latentvla_jax.prepare.run import prepare
from latentvla_jax.prepare.teachers import TeacherOptions
from latentvla_jax.utils.errors import InputError
from tests.fixtures.driving_logs import make_log_dataset, make_noise_image, make_straight_frames

BLURRED = np.full((32, 64, 3), 128, np.uint8)


@pytest.fixture
def logs(tmp_path):
    """Two logs with one sample each, at frame 3. BMP files keep their size when their pixels change."""
    logs = {name: make_straight_frames(12, name=name) for name in "ab"}
    for frame in logs["a"] + logs["b"]:
        Image.fromarray(frame.images["front"]).save(path := tmp_path / f"{frame.token}.bmp")
        frame.images["front"] = str(path)
    return logs


def blur_image_file(path):
    """Overwrites the image at `path`, and preserves its size and modification time."""
    stat = path.stat()
    Image.fromarray(BLURRED).save(path)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert path.stat().st_size == stat.st_size


def get_inodes(directory):
    return [path.stat().st_ino for path in sorted(directory.glob("shard-*"))]


def read_files(directory):
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_rerun_rewrites_only_shard_of_overwritten_frame(logs, tmp_path):
    prepare(output := tmp_path / "out", make_log_dataset(**logs), frame_tokenizer="none")
    inodes = get_inodes(output)
    blur_image_file(tmp_path / "b3.bmp")
    prepare(output, make_log_dataset(**logs), frame_tokenizer="none")
    np.testing.assert_array_equal(read_pixels(open_samples(str(output))[1].images[0]), BLURRED)
    assert np.equal(get_inodes(output), inodes).tolist() == [True, False]


def test_rerun_refits_codebook_to_overwritten_future_frame(logs, tmp_path):
    prepare(tmp_path / "out", make_log_dataset(**logs), frame_tokenizer="codebook")
    blur_image_file(tmp_path / "b4.bmp")
    for host in (1, 0):
        prepare(tmp_path / "out", make_log_dataset(**logs), frame_tokenizer="codebook", host_index=host, num_hosts=2)
    prepare(tmp_path / "fresh", make_log_dataset(**logs), frame_tokenizer="codebook")
    assert read_files(tmp_path / "out") == read_files(tmp_path / "fresh")


def test_rerun_rejects_fitting_codebook_over_reused_codebook(logs, tmp_path):
    prepare(tmp_path / "a", make_log_dataset(a=logs["a"]), frame_tokenizer="codebook")
    prepare(tmp_path / "b", make_log_dataset(b=logs["b"]), frame_tokenizer=tmp_path / "a")
    with pytest.raises(InputError, match="different --frame_tokenizer"):
        prepare(tmp_path / "b", make_log_dataset(b=logs["b"]), frame_tokenizer="codebook")


def test_host_does_not_finish_while_other_hosts_shard_is_stale(logs, tmp_path):
    prepare(output := tmp_path / "out", dataset := make_log_dataset(**logs), frame_tokenizer="none")
    blur_image_file(tmp_path / "b3.bmp")
    summaries = [prepare(output, dataset, frame_tokenizer="none", host_index=host, num_hosts=2) for host in (0, 1)]
    assert [summary["finished"] for summary in summaries] == [False, True]


def test_rerun_rewrites_records_of_row_file(tmp_path):
    Image.fromarray(make_noise_image(0)).save(tmp_path / "a.bmp")
    row = {"messages": [{"role": "user", "content": "Go."}], "GT": "[1, 2]", "images": ["a.bmp"]}
    (tmp_path / "rows.json").write_text(json.dumps([row]))
    for _ in range(2):
        prepare(tmp_path / "out", read_rows(str(tmp_path / "rows.json"), str(tmp_path)))
        assert open_samples(str(tmp_path / "out"))[0].images[0] == (tmp_path / "a.bmp").read_bytes()
        blur_image_file(tmp_path / "a.bmp")


def test_rerun_rewrites_changed_poses_and_in_memory_images(tmp_path):
    frames = make_straight_frames(12)
    for speed in (4.0, 6.0):
        dataset = make_log_dataset(a=[dataclasses.replace(frame, pose=(speed * frame.time, 0, 0)) for frame in frames])
        prepare(tmp_path, dataset, dataset, frame_tokenizer="none", allow_shared_frames=True)
        for source in (tmp_path, tmp_path / "test.jsonl"):
            assert f"Velocity: [{speed}, 0.0]" in open_samples(str(source))[0].prompt
    dataset = make_log_dataset(a=[dataclasses.replace(frame, images={"front": BLURRED}) for frame in frames])
    prepare(tmp_path, dataset, dataset, frame_tokenizer="none", allow_shared_frames=True)
    (saved_frame,) = (tmp_path / "frames").iterdir()
    for image in (saved_frame, open_samples(str(tmp_path))[0].images[0]):
        np.testing.assert_array_equal(read_pixels(image), BLURRED)


def test_rerun_rewrites_changed_teacher_array(logs, tmp_path):
    (tmp_path / "arrays/depth").mkdir(parents=True)
    for depth in (1.0, 2.0):
        np.save(tmp_path / "arrays/depth/a3", np.full((1, 2, 2), depth))
        teachers = TeacherOptions(arrays=tmp_path / "arrays")
        prepare(tmp_path / "out", make_log_dataset(a=logs["a"]), frame_tokenizer="none", teachers=teachers)
        assert (open_samples(str(tmp_path / "out"))[0].teachers["depth"] == depth).all()


def test_rerun_repairs_shard_copied_over_another(logs, tmp_path):
    prepare(output := tmp_path / "out", make_log_dataset(**logs), frame_tokenizer="none")
    expected, (first, second) = read_files(output), sorted(output.glob("shard-*"))
    assert first.stat().st_size == second.stat().st_size
    shutil.copyfile(first, second)
    with pytest.raises(InputError, match="shard-001"):
        open_samples(str(output))
    prepare(output, make_log_dataset(**logs), frame_tokenizer="none")
    assert read_files(output) == expected
    assert [record.token for record in open_samples(str(output))] == ["a3", "b3"]


def test_rerun_rewrites_output_whose_markers_have_no_source_digest(logs, tmp_path):
    prepare(output := tmp_path / "out", make_log_dataset(**logs), frame_tokenizer="none")
    expected, inodes = read_files(output), get_inodes(output)
    for path in output.glob("receipts/*"):
        marker = json.loads(path.read_text())
        path.write_text(json.dumps({key: marker[key] for key in ("plan", "labels", "entry", "frames")}))
    prepare(output, make_log_dataset(**logs), frame_tokenizer="none")
    assert np.not_equal(get_inodes(output), inodes).all() and read_files(output) == expected


def test_rerun_keeps_records_whose_source_frame_was_deleted(logs, tmp_path):
    prepare(output := tmp_path / "out", make_log_dataset(**logs), frame_tokenizer="none")
    expected = read_files(output)
    (tmp_path / "a3.bmp").unlink()
    with pytest.raises(InputError, match=r"a3\.bmp"):
        prepare(output, make_log_dataset(**logs), frame_tokenizer="none")
    assert read_files(output) == expected
