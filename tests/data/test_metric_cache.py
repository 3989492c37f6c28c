"""Tests of reading metric caches, caching parsed scenes and scoring a split."""

import lzma
import os
import pickle
import pickletools
import random
import subprocess
import sys

import jax
import numpy as np
import pytest
import shapely

from latentvla_jax.data.metric_cache import MetricCaches, loader
from latentvla_jax.data.metric_cache import parser as parser_module
from latentvla_jax.data.metric_cache.parser import parse_metric_cache
from latentvla_jax.driving import pdm
from latentvla_jax.driving.pdm.scene import EC, NC
from latentvla_jax.evaluation.navsim import check_scoring_mode, describe_scorer, score_plans
from latentvla_jax.evaluation.submission import write_submission
from latentvla_jax.utils.errors import InputError
from tests.fixtures import pdm_scenes
from tests.fixtures.pdm_scenes import (
    PLAN_TIMES,
    VEHICLE,
    PickledCall,
    compress_cache,
    make_metric_cache,
    make_parked_object,
    make_straight_path,
    make_two_lane_world,
    write_cache,
)

CRUISE_PLAN = make_straight_path(10 * PLAN_TIMES)
BLOCKED_SCENE = make_two_lane_world(
    make_parked_object(VEHICLE, 30, (4.0, 2.0)), lights=[(shapely.box(60, -2, 70, 2), np.ones(41, bool))]
)


def assert_scenes_equal(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, vars(actual), vars(expected))


def test_parse_accepts_pickles_of_other_python_versions():
    cache = make_metric_cache(BLOCKED_SCENE, "v2")
    expected = parser_module.parse_metric_cache(compress_cache(cache))
    cache.scene_type = PickledCall(getattr, pdm_scenes.CLASSES["SceneFrameType"], "ORIGINAL")
    cache.observation._unique_objects["thing0"]._tracked_object_type = PickledCall(
        getattr, pdm_scenes.CLASSES["TrackedObjectType"], "VEHICLE"
    )
    layers = cache.drivable_area_map.reduced[1][1]
    layers[:] = [
        PickledCall(getattr, pdm_scenes.CLASSES["SemanticMapLayer"], name) for name in ("ROADBLOCK", "LANE", "LANE")
    ]
    cache.cached_by_a_later_version = [1.0]
    with pdm_scenes.install_official_modules():
        assert_scenes_equal(parser_module.parse_metric_cache(lzma.compress(pickle.dumps(cache, 4))), expected)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "truncated"),
        (compress_cache(make_metric_cache(BLOCKED_SCENE))[:-40], "truncated"),
        (pickle.dumps({}) * 9, "not LZMA"),
        (compress_cache({"a": 1}), "not a NAVSIM metric cache"),
        (compress_cache(PickledCall(print, "ran")), "builtins.print, which is not allowed"),
        (compress_cache(PickledCall(getattr, pdm_scenes.CLASSES["MetricCache"], "__mro__")), "getattr"),
        (compress_cache(make_metric_cache(make_two_lane_world(motion=(np.nan, 0, 0, 0)))), "not finite"),
        (compress_cache(make_metric_cache(make_two_lane_world(centreline=np.zeros((1, 2))))), "centerline"),
    ],
    ids=range(8),
)
def test_load_error_names_invalid_file(tmp_path, content, message):
    path = write_cache(tmp_path / "cache", "a", content)
    with pytest.raises(InputError, match=f"{path}: .*{message}"):
        MetricCaches(tmp_path / "cache").load("a")


def test_parse_rejects_oversized_decompression(monkeypatch):
    monkeypatch.setattr(parser_module, "MAX_PICKLE_BYTES", 2**21)
    with pytest.raises(InputError, match="more than 2 MiB"):
        parser_module.parse_metric_cache(lzma.compress(bytes(2**22), preset=0))


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_corrupt_metric_cache_is_scored_or_rejected(version):
    content, rng, rejected_count = (
        pdm_scenes.pickle_cache(make_metric_cache(BLOCKED_SCENE, version)),
        random.Random(0),
        0,
    )
    # Excludes the opcode "r", for which the unpickler allocates a memo table of the size in the next four bytes.
    byte_choices = [byte for byte in range(256) if byte != ord("r")]
    for _ in range(150):
        corrupt_content = bytearray(content)
        corrupt_content[rng.randrange(len(corrupt_content))] = rng.choice(byte_choices)
        try:
            score = pdm.score(
                [parser_module.parse_metric_cache(lzma.compress(corrupt_content, preset=0))], [[CRUISE_PLAN]], version
            )["score"]
            assert 0 <= score <= 1
        except InputError:
            rejected_count += 1
    assert 30 < rejected_count < 150


def test_metric_caches_rejects_invalid_directories(tmp_path):
    with pytest.raises(InputError, match="missing is not a directory"):
        MetricCaches(tmp_path / "missing")
    root = tmp_path / "[my] cache"
    write_cache(root, "a", b"")
    with pytest.raises(InputError, match="parent directory of the logs"):
        MetricCaches(tmp_path)
    (root / "metadata").mkdir()
    (root / "metadata/x.csv").write_text("file_name\n/old/l/u/a/metric_cache.pkl\n/old/l/u/b/metric_cache.pkl\n")
    assert MetricCaches(root).tokens == ("a",)
    assert MetricCaches(root).indexed_tokens == ["a", "b"]
    with pytest.raises(InputError, match="no metric cache for scene 'b'"):
        MetricCaches(root).load("b")
    write_cache(root, "a", b"", log="other")
    with pytest.raises(InputError, match="two metric caches"):
        MetricCaches(root)


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_scene_cache_hits_until_file_changes(tmp_path, store, monkeypatch, version):
    parsed_contents = []
    monkeypatch.setattr(
        loader,
        "parse_metric_cache",
        lambda content: parsed_contents.append(content) or parser_module.parse_metric_cache(content),
    )
    path = write_cache(tmp_path / "cache", "a", make_metric_cache(BLOCKED_SCENE, version))
    caches = MetricCaches(tmp_path / "cache")
    first = caches.load("a")
    assert_scenes_equal(caches.load("a"), first)
    assert len(parsed_contents) == 1 and [file for file in (tmp_path / "cache").rglob("*") if file.is_file()] == [path]

    (entry,) = store.iterdir()
    corrupt_content = bytearray(entry.read_bytes())
    corrupt_content[-200] ^= 1
    entry.write_bytes(corrupt_content)
    assert_scenes_equal(caches.load("a"), first)
    assert len(parsed_contents) == 2

    write_cache(tmp_path / "cache", "a", make_metric_cache(make_two_lane_world(), version))
    assert len(caches.load("a").object_poses) == len(caches.load("a").object_poses) == 0
    assert len(parsed_contents) == 3 and list(store.iterdir()) == [entry]


@pytest.mark.parametrize("cause", ["Not a directory", "GiB are free"])
def test_unwritable_scene_cache_warns_once(tmp_path, store, monkeypatch, cause):
    if cause == "Not a directory":
        store.parent.parent.write_text("a file")
    else:
        monkeypatch.setattr(loader, "_MIN_FREE_BYTES", 2**70)
    warnings = []
    monkeypatch.setattr(loader.log, "warning", lambda template, *arguments: warnings.append(template % arguments))
    for token in "ab":
        write_cache(tmp_path / "cache", token, make_metric_cache(BLOCKED_SCENE))
    assert score_plans(MetricCaches(tmp_path / "cache"), dict.fromkeys("ab", CRUISE_PLAN))["a"][NC] == 0
    assert len(warnings) == 1 and cause in warnings[0] and not list(store.glob("*"))


def test_scene_cache_evicts_least_recently_used_entry(tmp_path, store, monkeypatch):
    for token in "abcd":
        write_cache(tmp_path / "cache", token, make_metric_cache(BLOCKED_SCENE))
    for token in "abc":
        MetricCaches(tmp_path / "cache").load(token)
    oldest, *newer = store.iterdir()
    (unrelated_file := store / "notes.txt").write_text("Not an entry.")
    for path in (oldest, unrelated_file):
        os.utime(path, (1, 1))
    monkeypatch.setattr(loader, "MAX_CACHE_BYTES", 2 * oldest.stat().st_size)
    MetricCaches(tmp_path / "cache").load("d")
    assert not oldest.exists() and all(path.exists() for path in (*newer, unrelated_file))


def test_loader_module_does_not_import_jax():
    program = f"import sys, {loader.__name__}; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


def test_workers_preserve_order_and_propagate_errors(tmp_path):
    contents = (
        compress_cache(make_metric_cache(make_two_lane_world())),
        compress_cache(make_metric_cache(BLOCKED_SCENE)),
    )
    blocked = {f"t{index}": index % 7 == 0 for index in range(150)}
    for token, is_blocked in blocked.items():
        write_cache(tmp_path / "cache", token, contents[is_blocked])
    caches = MetricCaches(tmp_path / "cache")
    for token in list(blocked)[::11]:
        caches.load(token)
    scores = score_plans(caches, dict.fromkeys(blocked, CRUISE_PLAN) | {"t1": None}, workers=2)
    assert set(scores.pop("t1").values()) == {0} and len(scores) == 149
    assert all(row["score"] == pytest.approx(1 - blocked[token]) for token, row in scores.items())

    path = write_cache(tmp_path / "cache", "t140", b"")
    with pytest.raises(InputError, match=f"^{path}: The file is truncated"):
        score_plans(MetricCaches(tmp_path / "cache", keep_parsed=False), dict.fromkeys(blocked, CRUISE_PLAN), workers=2)


def test_extended_comfort_pairs_adjacent_frames_and_penalizes_missing_plan(tmp_path):
    frames = {"a": ("x", 0.0), "b": ("x", 0.5), "c": ("x", 0.9), "d": ("x", 1.5), "e": ("y", 2.0)}
    for token, (log, seconds) in frames.items():
        write_cache(
            tmp_path / "cache",
            token,
            make_metric_cache(make_two_lane_world(), "v2", time_us=int(seconds * 1e6), log=log),
            log,
        )

    def compute_scores(**overrides):
        rows = score_plans(MetricCaches(tmp_path / "cache"), dict.fromkeys("edcba", CRUISE_PLAN) | overrides, "v2")
        return np.array([[rows[token][name] for token in frames] for name in (EC, "score")])

    np.testing.assert_allclose(compute_scores(), [[np.nan, 1, 1, np.nan, np.nan], [1] * 5], atol=1e-5)
    np.testing.assert_allclose(
        compute_scores(b=None), [[np.nan, 0, 0, np.nan, np.nan], [1, 0, 14 / 16, 1, 1]], atol=1e-5
    )
    assert compute_scores(a=make_straight_path(10 * PLAN_TIMES - PLAN_TIMES**2))[0, 1:3].tolist() == [0, 1]


def test_check_mode_rejects_unsupported_modes(tmp_path):
    write_cache(tmp_path / "cache", "a", make_metric_cache(make_two_lane_world(), "v2"))
    write_cache(tmp_path / "cache", "b", make_metric_cache(make_two_lane_world(), "v2", synthetic=True))
    caches = MetricCaches(tmp_path / "cache")
    check_scoring_mode("v2", "non_reactive", caches=caches)
    assert "v2.2" in describe_scorer("v2")["scorer"] and describe_scorer("v1.0") == {
        "scorer": "NAVSIM v1.0 PDMS",
        "traffic": "log_replay",
    }
    for mode, message in [
        ({"traffic": "reactive"}, "reactive traffic is not implemented"),
        ({"traffic": "replay"}, "Did you mean 'log_replay'"),
        ({"two_stage": True}, "two-stage"),
        ({"caches": caches}, r"v2 metric cache, but scorer v1\.1"),
    ]:
        with pytest.raises(InputError, match=message):
            check_scoring_mode("v1.1", **mode)
    with pytest.raises(InputError, match=r"synthetic.*two-stage"):
        score_plans(caches, {"a": CRUISE_PLAN, "b": CRUISE_PLAN}, "v2")
    with pytest.raises(InputError, match=r"scene a: .*\(7, 3\)"):
        score_plans(caches, {"a": CRUISE_PLAN[:7]}, "v2")


def test_submission_unpickles_with_official_class_names(tmp_path):
    path, team_name = tmp_path / "new/submission.pkl", "cnumpy._core.multiarray\n_reconstruct\n Zoë"
    write_submission(path, {"a": CRUISE_PLAN, "b": CRUISE_PLAN[::-1]}, {"team_name": team_name, "country": "Chile"})
    content = path.read_bytes()
    names = {name.split()[0] for opcode, name, _ in pickletools.genops(content) if opcode.name == "GLOBAL"}
    assert {name for name in names if not name.startswith(("navsim", "nuplan"))} == {"numpy", "numpy.core.multiarray"}
    with pdm_scenes.install_official_modules():
        submission = pickle.loads(content)
    (plans,) = submission.pop("predictions")
    assert submission == {
        "team_name": team_name,
        "authors": "",
        "email": "",
        "institution": "",
        "country / region": "Chile",
    }
    assert list(plans) == ["a", "b"] and type(plans["b"]) is pdm_scenes.CLASSES["Trajectory"]
    np.testing.assert_array_equal(plans["b"].poses, CRUISE_PLAN[::-1])
    assert vars(plans["a"].trajectory_sampling) == {"num_poses": 8, "time_horizon": 4, "interval_length": 0.5}

    for plan in (None, CRUISE_PLAN[:7], CRUISE_PLAN * np.nan):
        with pytest.raises(InputError, match="1 of 2 have none: b"):
            write_submission(path, {"a": CRUISE_PLAN, "b": plan}, {})
    assert path.read_bytes() == content and list(path.parent.iterdir()) == [path]


def test_parse_metric_cache_rejects_small_file_with_many_opcodes():
    with pytest.raises(InputError, match="more than 524,288 opcodes"):
        parse_metric_cache(lzma.compress(b"\x80\x04(" + b"\x8f" * 2_000_000 + b"l.", preset=0))
