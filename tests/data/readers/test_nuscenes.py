import json
import random

import numpy as np
import pytest

from latentvla_jax.data.readers.nuscenes import NuScenesReader
from latentvla_jax.utils import safe_pickle
from latentvla_jax.utils.errors import InputError
from tests.fixtures.driving_logs import FRONT_AXES, read_all_samples
from tests.fixtures.nuscenes_tables import make_tables, make_transform, write_tables


def make_northbound_tables():
    """Returns tables of an ego at 6 m/s along x = 100, approaching a stationary bus at y = 230."""
    mount, intrinsics = make_transform((1.5, 0, 1.5), rotation=FRONT_AXES), [[1200, 0, 800], [0, 1200, 450], [0, 0, 1]]
    bus = [("bus", make_transform((100, 230, 1.5), np.pi / 2), (11, 3, 3))]
    egos = [make_transform((100, 200 + 3 * index, 0), np.pi / 2) for index in range(13)]
    return make_tables(
        [({"CAM_FRONT": (mount, ego, intrinsics), "LIDAR_TOP": (np.eye(4), ego, [])}, bus) for ego in egos]
    )


def test_real_boxes_project_to_annotated_pixels(data, tmp_path):
    (path,) = (data / "nuscenes/frame").glob("*.pkl")
    (info,) = safe_pickle.load_restricted_pickle(path.read_bytes(), {})["data_list"]
    ego, lidar = np.array(info["ego2global"]), np.array(info["lidar_points"]["lidar2ego"])
    channels = {"LIDAR_TOP": (lidar, ego, [])}
    for name, camera in info["images"].items():
        camera_ego_pose = ego @ lidar @ np.linalg.inv(camera["lidar2cam"]) @ np.linalg.inv(camera["cam2ego"])
        channels[name] = np.array(camera["cam2ego"]), camera_ego_pose, camera["cam2img"]
    boxes = [[float(value) for value in instance["bbox_3d"]] for instance in info["instances"]]
    boxes = [(str(i), ego @ lidar @ make_transform(box[:3], box[6]), box[3:6]) for i, box in enumerate(boxes)]
    (frame,) = NuScenesReader(write_tables(tmp_path, make_tables([(channels, boxes)])), "v").read_frames("scene")
    assert len(frame.cameras) == 6
    for name, annotations in info["cam_instances"].items():
        pixels, depths = frame.cameras[name.removeprefix("CAM_").lower()].project(frame.objects.boxes[:, :3])
        for instance in annotations:
            nearest = np.linalg.norm(pixels - instance["center_2d"], axis=1).argmin()
            np.testing.assert_allclose(pixels[nearest], instance["center_2d"], atol=0.1)
            np.testing.assert_allclose(depths[nearest], instance["depth"], atol=0.01)
            np.testing.assert_allclose(frame.objects.boxes[nearest, [3, 5, 4]], instance["bbox_3d"][3:6], atol=1e-3)


def test_real_tables_are_joined_by_token(data):
    tables = NuScenesReader(data / "nuscenes", "lyft_tables")
    (frame,) = tables.read_frames("9d0166ccd4af9c089738587f6e3d21cd9c8b6102787427da8c3b4f64161160c5")
    assert len(frame.images) == 7 and frame.images["front"].endswith("host-a101_cam0_1240710385850000006.jpeg")
    assert frame.cameras["front"].rotation[0, 2] > 0.99 > -0.99 > frame.cameras["back"].rotation[0, 2]
    assert frame.objects.categories == ["car"] * 4
    assert frame.objects.boxes[0, 3:6].tolist() == [4.495, 2.046, 1.849]
    assert read_all_samples(tables.read_dataset("all")) == []  # A single frame has no history.


def test_scene_includes_tracks_and_road_edges(tmp_path):
    corners = [(97.5, 0), (110, 0), (110, 400), (97.5, 400)]
    layers = {
        "node": [{"token": str(i), "x": x, "y": y} for i, (x, y) in enumerate(corners)],
        "polygon": [{"token": "p", "exterior_node_tokens": list("0123"), "holes": [{"node_tokens": []}]}],
        "drivable_area": [{"token": "d", "polygon_tokens": ["p"]}],
    }
    (tmp_path / "maps/expansion").mkdir(parents=True)
    (tmp_path / "maps/expansion/boston-seaport.json").write_text(json.dumps(layers))
    first, second = read_all_samples(
        NuScenesReader(
            write_tables(tmp_path, make_northbound_tables() | {"splits": {"val": ["scene-0001"]}}), "v"
        ).read_dataset("val")
    )
    assert (first.token, second.token, first.images) == ("s3", "s4", [str(tmp_path / "samples/CAM_FRONT3.jpg")])
    np.testing.assert_allclose(first.scene.future, [(3 * step, 0, 0) for step in range(1, 9)], atol=1e-9)
    np.testing.assert_allclose(first.scene.tracks[0].box_at(0), (21, 0, 1.5, 11, 3, 3, 0), atol=1e-6)
    assert first.scene.tracks[0].label == "vehicle.bus.rigid"
    assert first.reasoning == (
        "The road's edge is 1.4 m to the left. There is a stopped bus 21 m ahead. "
        "So the ego should maintain speed and keep lane."
    )


def make_lateral_offset_tables(offsets):
    """Returns tables of an ego at 8 m/s along the x axis, with the lateral position `offsets` at each key frame."""
    mount, intrinsics = make_transform((1.5, 0, 1.5), rotation=FRONT_AXES), [[1200, 0, 800], [0, 1200, 450], [0, 0, 1]]
    egos = [make_transform((400 + 4 * index, 900 + offset, 0)) for index, offset in enumerate(offsets)]
    return make_tables([({"CAM_FRONT": (mount, ego, intrinsics)}, []) for ego in egos])


@pytest.mark.parametrize(
    ("future_offsets", "command"),
    [([0, 0, 0, 0.3, 0.9, 1.7, 2.6, 3.6], "MOVE FORWARD"), ([0, -0.3, -0.9, -1.5, -2, -2.2, -2, -1.5], "TURN RIGHT")],
)
def test_command_is_derived_at_three_seconds(tmp_path, future_offsets, command):
    root = write_tables(tmp_path, make_lateral_offset_tables([0] * 4 + future_offsets))
    (sample,) = read_all_samples(NuScenesReader(root, "v").read_dataset("all"))
    assert f"Command: {command}." in sample.prompt


def test_localization_jump_omits_only_samples_that_span_it(tmp_path, caplog):
    root = write_tables(tmp_path, make_lateral_offset_tables([0] * 13 + [9] * 12))
    samples = read_all_samples(NuScenesReader(root, "v").read_dataset("all"))
    assert [sample.token for sample in samples] == ["s3", "s4", "s16"]
    assert "frame 14 (s13): `y` changes by 9.0 meters" in caplog.text


def test_unannotated_tables_have_no_reasoning(tmp_path):
    samples = read_all_samples(
        NuScenesReader(write_tables(tmp_path, make_northbound_tables() | {"sample_annotation": []}), "v").read_dataset(
            "all"
        )
    )
    assert [sample.reasoning for sample in samples] == ["", ""]


@pytest.mark.parametrize(
    ("change", "split", "message"),
    [
        ({}, "train", "needs .*splits.json"),
        ({"splits": {"train": []}}, "trian", "Did you mean 'train'"),
        ({"splits": {"train": ["scene-0002"]}}, "train", "is missing 1 scenes"),
        ({"ego_pose": []}, "all", "sample s12: ego_pose.json has no row"),
        ({"sample": {"token": 1}}, "all", "sample.json: A table should be a JSON array"),
    ],
)
def test_nuscenes_rejects_invalid_split_or_table(tmp_path, change, split, message):
    with pytest.raises(InputError, match=message):
        read_all_samples(
            NuScenesReader(write_tables(tmp_path, make_northbound_tables() | change), "v").read_dataset(split)
        )


def test_fuzzed_table_loads_or_raises_input_error(tmp_path):
    rng, valid_json, error_count = random.Random(0), json.dumps(make_northbound_tables()), 0
    for _ in range(60):
        tables = json.loads(valid_json)
        row = rng.choice(tables[rng.choice(list(tables))])
        key = rng.choice(list(row))
        row[key] = rng.choice([None, "x", [], [0, 0, 0, 0], {}, 1e308, ...])
        if row[key] is ...:
            del row[key]
        try:
            read_all_samples(NuScenesReader(write_tables(tmp_path, tables), "v").read_dataset("all"))
        except InputError as error:
            assert str(tmp_path) in str(error) or "scene-0001" in str(error)
            error_count += 1
    assert error_count > 30
