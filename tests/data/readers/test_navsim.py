import json
import os
import pickle
import random
import re
import tarfile

import numpy as np
import pytest

from latentvla_jax.data.readers.navsim import NavsimReader
from latentvla_jax.data.sandbox import FRAME_SIZE
from latentvla_jax.driving.reasoning import describe
from latentvla_jax.prepare.sandbox_logs import write_sandbox_logs
from latentvla_jax.sandbox.world import make_scene
from latentvla_jax.tokenization.prompts import remove_history_brackets
from latentvla_jax.utils.errors import InputError
from tests.fixtures.driving_logs import make_navsim_frames, read_all_samples, write_navsim_logs


def make_straight_log(count=16, **options):
    return make_navsim_frames([(2.0 * index, 0, 0) for index in range(count)], **options)


def read_samples(root, split="mini", maps=""):
    return read_all_samples(NavsimReader(root, maps).read_dataset(str(split)))


def reconstruct_log(prompt, answer):
    """Reconstructs the log of a real row to two decimals. The offset of 0.001 preserves the sign of a zero."""
    texts = re.findall(r"-?\d+\.\d+", prompt + answer)
    numbers = np.array([float(text) + (-0.001 if text[0] == "-" else 0.001) for text in texts])
    history, future = np.split(numbers[4:].reshape(11, 3), [3])
    command = ["TURN LEFT", "MOVE FORWARD", "TURN RIGHT"].index(re.search(r"Command: ([A-Z ]+)", prompt)[1])
    return make_navsim_frames([*history, (0, 0, 0), *future, *future[-2:]], numbers[:4], command)


def test_navsim_prompts_and_answers_match_released_rows(data, tmp_path):
    tests = [(row["messages"][0]["content"], row["GT"]) for row in json.loads((data / "navsim/test.json").read_text())]
    instruction = tests[0][0].partition("Output the")[2]
    lines = (data / "navsim/rows_without_frames_latent.jsonl").read_text().splitlines()
    turns = [[turn["content"] for turn in json.loads(line)["messages"]] for line in lines]
    training = [
        (prompt, re.search("<answer>(.*)</answer>", response)[1])
        for prompt, response in turns
        if prompt.endswith(instruction)
    ]
    assert len(training) == 60
    logs = {f"{index:03}": reconstruct_log(*row) for index, row in enumerate(tests + training)}
    samples = read_samples(write_navsim_logs(tmp_path, **logs))
    assert [(sample.prompt, sample.answer) for sample in samples[:4]] == tests
    assert [(remove_history_brackets(sample.prompt), sample.answer) for sample in samples[4:]] == training


def test_sandbox_logs_round_trip_through_navsim_reader(tmp_path):
    write_sandbox_logs(tmp_path, scenes=40, test_scenes=1)
    samples, all_reasoning = read_samples(tmp_path, tmp_path / "train.yaml", maps=None), ""
    assert len(samples) == 40
    for sample in samples:
        expected_scene, scene = make_scene(int(sample.log.removeprefix("sandbox-"))), sample.scene
        np.testing.assert_allclose(scene.future, expected_scene.future, atol=1e-6)
        np.testing.assert_allclose(scene.ego.history, expected_scene.ego.history, atol=1e-6)
        assert (scene.ego.velocity, scene.ego.command) == (expected_scene.ego.velocity, expected_scene.ego.command)
        for name, camera in expected_scene.cameras.items():
            points = np.array([[9.0, 7, 0], [-4, -8, 1]])
            np.testing.assert_allclose(
                scene.get_camera(name, 0, FRAME_SIZE).project(points)[0], camera.project(points)[0]
            )
            assert os.path.exists(sample.views[name])
        for track, original in zip(scene.tracks, expected_scene.tracks, strict=True):
            for time in (-1.5, 0.0, 4.0):
                np.testing.assert_allclose(track.box_at(time)[:6], original.box_at(time)[:6], atol=1e-4)
                assert np.cos(track.box_at(time)[6] - original.box_at(time)[6]) > 0.9999
        if all(light.state == "red" for light in expected_scene.lights):  # Logs do not record green lights.
            road, rest = re.sub("car|truck", "vehicle", describe(expected_scene)).split(". ", 1)
            # The curb is 2.75 m from the lane center. In a curve, the bumper is closer to one side.
            assert re.fullmatch(rf"{road}\. The road's edge is (1\.\d) m to the right\. {rest}", sample.reasoning)
            all_reasoning += sample.reasoning
    assert all(words in all_reasoning for words in ("red light", "stopped vehicle", "curves to the left", "is 1.6 m"))


def test_camera_extrinsics_compose_with_lidar_pose(tmp_path):
    frames = make_straight_log(14)
    frames[3]["lidar2ego"] = np.array([[0.0, -1, 0, 1], [1, 0, 0, 0], [0, 0, 1, 0.5], [0, 0, 0, 1]])
    (sample,) = read_samples(write_navsim_logs(tmp_path, log=frames))
    pixel, depth = sample.camera.project(np.array([1.0, 11.7, 2.0]))  # The lidar, and so the camera, looks left.
    np.testing.assert_allclose([*pixel, depth], [960, 560, 10])
    assert sample.future_images == [str(tmp_path / f"sensor_blobs/mini/log/CAM_F0/{i}.jpg") for i in (4, 5)]


@pytest.mark.parametrize(
    ("text", "frame_indices"),
    [
        ("frame_interval: 1", [3, 4, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19]),
        ("frame_interval: null\nlog_names: null\ntokens: null\nmax_scenes: null", [3, 17]),
        ("log_names: [log]\ninclude_synthetic_scenes: False\nsynthetic_scene_tokens: null", [3, 17]),
        ("frame_interval: 2\nhas_route: false\nnum_future_frames: 20", [3, 5, 7, 9]),
        ("\ufeffframe_interval: 1\r\ntokens:\r\n- 0000000000000007\r\n- '0000000000000002'\r\n", [7]),
    ],
)
def test_scene_filter_selects_same_frames_as_devkit(tmp_path, text, frame_indices):
    frames = make_straight_log(30)
    frames[5]["roadblock_ids"] = []
    (tmp_path / "split.yaml").write_bytes(text.encode())
    assert [
        int(s.token) for s in read_samples(write_navsim_logs(tmp_path, log=frames), tmp_path / "split.yaml")
    ] == frame_indices


def test_split_file_selects_filter_and_directory(tmp_path):
    write_navsim_logs(tmp_path, "trainval", a=make_straight_log(command=0), b=make_straight_log())
    write_navsim_logs(tmp_path, "mini", a=make_straight_log(command=2))
    (tmp_path / "scene_filter").mkdir()
    (tmp_path / "scene_filter/navmini.yaml").write_text("log_names: [a]")
    (tmp_path / "navmini.yaml").write_text("defaults:\n  - scene_filter: navmini\n\ndata_split: mini")
    assert [s.ego.command for s in read_samples(tmp_path, tmp_path / "navmini.yaml")] == ["TURN RIGHT"]
    assert [s.ego.command for s in read_samples(tmp_path, tmp_path / "scene_filter/navmini.yaml")] == ["TURN LEFT"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("log_names: [log, other]", "is missing 1 of the split's logs: other.pkl"),
        ("tokens: abc", "split.yaml: `tokens` should be a list"),
        ("tokens: [a]\nnum_future_frames: 0", "at least 8"),
        ("tokens: [a]\nmax_scenes: 5", "max_scenes"),
        ("a\nb", "one of the devkit's files"),
        ("seed: 1", "should have `log_names`"),
        ("log_names: [log]\ntoken: [a]", "Unknown key 'token'. Did you mean 'tokens'"),
        ("log_names: [log]\ninclude_synthetic_scenes: true", "`include_synthetic_scenes` is set.* two-stage"),
        ("log_names: [log]\nreactive_synthetic_initial_tokens: [0123456789abcdef0]", "split.yaml: .* two-stage"),
        ("data_split: test\nreactive_all_mapping: [[a, b, [[c, d]]]]", "`reactive_all_mapping` is set"),
        ("tokens: [", "not valid YAML"),
        ("data_split: test\ndefaults: [{scene_filter: gone}]", "gone.yaml: No such file"),
    ],
)
def test_read_split_rejects_invalid_file(tmp_path, text, message):
    (tmp_path / "split.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        read_samples(write_navsim_logs(tmp_path, log=make_straight_log()), tmp_path / "split.yaml")


def test_navsim_rejects_devkit_two_stage_split(data, tmp_path):
    with tarfile.open(data / "pdm/reactive/two_stage/dataset.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    root = tmp_path / "dataset"
    for path in ("golden_two_stage.yaml", "scene_filter/golden_two_stage.yaml"):
        with pytest.raises(InputError, match=f"{path}: .* two-stage split"):
            NavsimReader(root, "").read_test_dataset(str(root / "train_test_split" / path))


def test_jump_and_gap_omit_training_scenes_but_keep_test_scenes(tmp_path):
    frames = make_navsim_frames([(2.0 * index, 400_000 * (index == 13), 0) for index in range(42)])
    reader = NavsimReader(write_navsim_logs(tmp_path, log=frames[:27] + frames[28:]), "")
    samples = read_all_samples(reader.read_dataset("mini"))
    assert [int(sample.token) for sample in samples] == [3, 4, 17, 18, 31]
    assert all(sample.scene.future[-1, 0] == pytest.approx(16) for sample in samples)
    samples = read_all_samples(reader.read_test_dataset("mini"))
    assert len(samples) == 41 - 13
    assert [int(sample.token) for sample in samples if not sample.answer] == list(range(5, 14))


def test_navsim_rejects_log_in_wrong_unit(tmp_path):
    frames = make_navsim_frames([(200.0 * index, 0, 0) for index in range(16)])
    with pytest.raises(InputError, match=r"log drive: `x` and `y` .* 400 m/s.* centimeters"):
        read_samples(write_navsim_logs(tmp_path, drive=frames))


def test_constant_command_reproduces_paper_prompts(data, tmp_path):
    rows = json.loads((data / "navsim/navtest/released_results_200.json").read_text())
    expected = [("<image>" + row["messages"][0]["content"][1]["text"], row["GT"]) for row in rows[::4]]
    logs = {
        f"{index:03}": reconstruct_log(prompt.replace("MOVE FORWARD", "TURN LEFT"), answer)
        for index, (prompt, answer) in enumerate(expected)
    }
    reader = NavsimReader(write_navsim_logs(tmp_path, **logs), "")
    constant, logged = (read_all_samples(reader.read_test_dataset("mini", flag)) for flag in (True, False))
    assert [(sample.prompt, sample.answer) for sample in constant] == expected
    assert all("Command: TURN LEFT." in sample.prompt for sample in logged)
    assert [sample.reasoning for sample in constant] == [sample.reasoning for sample in logged]


def test_log_pickle_executes_no_code(tmp_path):
    class CreatesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(InputError, match=r"log\.pkl: .*mkdir"):
        read_samples(write_navsim_logs(tmp_path, log=[CreatesDirectory()]))
    assert not (tmp_path / "made").exists()


def test_navsim_reports_missing_or_corrupt_map(tmp_path):
    write_navsim_logs(tmp_path, log=make_straight_log())
    (directory := tmp_path / "maps/us-ma-boston/9.12").mkdir(parents=True)
    with pytest.raises(InputError, match="us-ma-boston should contain one"):
        read_samples(tmp_path, maps=None)
    (directory / "map.gpkg").write_text("not a database")
    with pytest.raises(InputError, match=r"map\.gpkg: The file is not a nuPlan map"):
        read_samples(tmp_path, maps=None)


def test_fuzzed_log_loads_or_raises_input_error(tmp_path):
    rng, valid_bytes, error_count = random.Random(0), pickle.dumps(make_straight_log(14)), 0
    for _ in range(200):
        frames = pickle.loads(valid_bytes)
        fields = rng.choice([frames[3], frames[3], frames[3]["anns"], frames[3]["cams"]["CAM_F0"]])
        key = rng.choice(list(fields))
        fields[key] = rng.choice([None, "x", [], [[1]], {}, np.nan, 10**400, np.full(4, np.inf), np.zeros(4), ...])
        if fields[key] is ...:
            del fields[key]
        try:
            samples = read_samples(write_navsim_logs(tmp_path, log=frames))
        except InputError as error:
            assert re.search(r"log\.pkl|log log, frame", str(error))
            error_count += 1
        else:
            assert all(sample.answer.startswith("[2.0, ") for sample in samples)
    assert error_count > 100


def test_fuzzed_map_geometry_loads_or_raises_input_error(tmp_path):
    write_sandbox_logs(tmp_path, scenes=1, test_scenes=1)
    (path,), rng, error_count = tmp_path.rglob("map.gpkg"), random.Random(0), 0
    valid_bytes = path.read_bytes()
    blobs = [match.start() for match in re.finditer(rb"GP\x00\x01", valid_bytes)]
    for _ in range(60):
        corrupt = bytearray(valid_bytes)
        corrupt[rng.choice(blobs) + rng.randrange(3, 40)] = rng.randrange(256)
        path.write_bytes(corrupt)
        try:
            read_samples(tmp_path, tmp_path / "train.yaml", maps=None)
        except InputError as error:
            assert "map.gpkg" in str(error)
            error_count += 1
    assert error_count > 10
