import dataclasses
import json

import numpy as np
import pytest
import shapely
from etils import epath

from latentvla_jax.data import sandbox
from latentvla_jax.data.images import read_pixels
from latentvla_jax.data.rows import JsonDataSource
from latentvla_jax.data.sample import Sample
from latentvla_jax.data.sandbox import LANE_RADIUS, SandboxSamples, write_test_set
from latentvla_jax.data.teachers import TEACHER_CLASSES, teacher_array
from latentvla_jax.sandbox import shapes
from latentvla_jax.sandbox.render import render, render_labels
from latentvla_jax.utils.errors import InputError

VIEWS = ("left", "front", "back")


def test_write_test_set_preserves_view_order(tmp_path):
    (sample,) = SandboxSamples(range(3, 4), None, VIEWS)
    write_test_set([sample], epath.Path(tmp_path))
    (row,) = JsonDataSource(str(tmp_path / "test.jsonl"))
    assert row.prompt == sample.prompt and row.prompt.count("<image>") == 3 and not row.invalid_fields
    for name, image, camera in zip(VIEWS, row.images, row.cameras, strict=True):
        np.testing.assert_array_equal(read_pixels(image), render(sample.scene, name))
        np.testing.assert_array_equal(read_pixels(image), sample.views[name])
        np.testing.assert_array_equal(camera.rotation, sample.scene.cameras[name].rotation)
    np.testing.assert_array_equal(row.lanes, sample.lanes)
    assert json.loads((tmp_path / "test.jsonl").read_text())["images"][0] == "0000-left.png"


@pytest.mark.parametrize(("views", "message"), [(["frnt"], "Did you mean 'front'"), ("front", "list"), ([], "list")])
def test_sandbox_source_rejects_invalid_views(views, message):
    with pytest.raises(InputError, match=message):
        SandboxSamples(range(1), None, views)


def test_sandbox_teachers_cast_rays_lazily(monkeypatch):
    monkeypatch.setattr(sandbox, "cast_label_rays", lambda *_: 1 / 0)
    teachers = SandboxSamples(range(1), None)[0].teachers
    assert "depth" in teachers and "other" not in teachers and len(teachers) == 5
    with pytest.raises(ZeroDivisionError):
        teachers["depth"]


def test_sandbox_teachers_match_rendered_labels_of_each_view():
    observed_classes = set()
    for sample in SandboxSamples(range(20), None, VIEWS):
        depths, labels = teacher_array(sample, "depth"), teacher_array(sample, "classes")
        features = teacher_array(sample, "features")
        assert depths.shape == labels.shape == (3, 16, 32) and features.shape == (3, 8, 16, 12)
        for view, name in enumerate(VIEWS):
            depth, classes = render_labels(sample.scene, name, size=(32, 16))
            sandbox_names, teacher_names = np.array(shapes.CLASSES)[classes], np.array(TEACHER_CLASSES)[labels[view]]
            np.testing.assert_array_equal(depths[view], np.nan_to_num(depth, posinf=0))
            np.testing.assert_array_equal(
                teacher_names == "vehicle", (sandbox_names == "car") | (sandbox_names == "truck")
            )
            assert set(sandbox_names[teacher_names == "road edge"]) <= {"road"}
            np.testing.assert_allclose(
                features[view, 7, 2, :3] * 255, sample.images[view][56:, 16:24].mean((0, 1)), 1e-5
            )
            observed_classes |= set(teacher_names.flat)
    assert observed_classes == set(TEACHER_CLASSES) - {"traffic sign"}


def test_sandbox_dynamics_follow_expert_trajectory():
    for sample in SandboxSamples(range(20), None):
        grids = [teacher_array(sample, "geometry"), *teacher_array(sample, "dynamics")]
        for time, grid in zip((0, 1, 2.5, 4), grids, strict=True):
            depth, classes = render_labels(sample.scene, time=time, size=(16, 8))
            np.testing.assert_allclose(grid[..., 0], (10 / depth).reshape(4, 2, 8, 2).mean((1, 3)), atol=1e-5)
            assert grid[..., 4:].mean((0, 1)) * 128 == pytest.approx(np.bincount(classes.flat, minlength=8))
            # The bottom row shows the ground directly in front of the ego's position at `time`.
            assert np.linalg.norm(10 * grid[3, :, 1:3].mean(0) - sample.scene.interpolate_ego_pose(time)[:2]) < 7


def test_sandbox_lanes_match_centerlines_within_radius():
    for sample in SandboxSamples(range(40), None):
        disk = shapely.Point(0, 0).buffer(LANE_RADIUS, 64)
        clipped = [shapely.LineString(lane.centreline) & disk for lane in sample.scene.lanes]
        clipped = [line for line in clipped if line.length > 3]
        assert sample.lanes.dtype == np.float32 and not sample.lanes[..., 2].any()
        for lane, line in zip(sample.lanes, clipped, strict=True):
            expected = shapely.line_interpolate_point(line, np.linspace(0, 1, 11), normalized=True)
            np.testing.assert_allclose(lane[:, :2], shapely.get_coordinates(expected), atol=0.35)


@pytest.mark.parametrize(
    ("name", "array", "message"),
    [
        ("depth", None, "location: The sample has no 'depth' target.*--depth=MODEL"),
        ("depth", np.ones((1, 2, 2)), r"\[2 views, height, width\], not \[1, 2, 2\]"),
        ("depth", -np.ones((2, 2, 2)), "meters"),
        ("depth", np.ones((2, 2, 2), np.uint16), "floating-point"),
        ("classes", np.full((2, 2, 2), 7), "0 to 6, not 7"),
        ("classes", np.ones((2, 2, 2)), "integers"),
        ("dynamics", np.ones((2, 2, 2, 2)), "3 spans"),
        ("geometry", np.full((2, 2, 2), 1e99), "finite"),
        ("geometry", np.ones((2, 0, 2)), "shape"),
        ("feature", None, "Did you mean 'features'"),
    ],
)
def test_teacher_array_rejects_invalid_array(name, array, message):
    sample = Sample("location", ["a", "b"], "")
    with pytest.raises(InputError, match=message):
        teacher_array(sample if array is None else dataclasses.replace(sample, teachers={name: array}), name)
