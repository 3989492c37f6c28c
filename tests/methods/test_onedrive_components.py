"""OneDrive's components against simple reference implementations."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import shapely
from scipy.optimize import linear_sum_assignment

from latentvla_jax import InputError
from latentvla_jax.data.batch import collate_examples
from latentvla_jax.driving.geometry import compute_box_corners
from latentvla_jax.methods.onedrive import heads, memory, targets
from latentvla_jax.methods.onedrive.heads import solve_assignment
from latentvla_jax.methods.onedrive.layers import (
    MixedLayer,
    PositionedStates,
    QueryLayout,
    compute_frustum_points,
    compute_token_rays,
)
from latentvla_jax.methods.onedrive.network import DecoderInputs, Queries, insert_queries
from latentvla_jax.methods.onedrive.perception_report import count_vehicle_matches, score_detections
from latentvla_jax.methods.onedrive.processor import encode_frame_metadata
from latentvla_jax.methods.onedrive.settings import DETECTION_CLASSES, OneDriveSettings
from latentvla_jax.models.decoder import SharedLayerInputs, compute_decoder_rope
from latentvla_jax.training.initialization import get_parameter_shapes
from latentvla_jax.training.trainer import build_experiment_stages
from tests.fixtures.method_runner import encode_inputs
from tests.fixtures.nuscenes_frame import SURROUND_VIEWS, load_nuscenes_sample, read_nuscenes_info
from tests.fixtures.tiny_models import make_random_params
from tests.fixtures.tiny_onedrive import (
    get_driving_sequences,
    get_smoke_onedrive,
    make_onedrive_config,
    make_onedrive_experiment,
    make_pose,
)

SMALL_SETTINGS = OneDriveSettings(detection_queries=6, lane_queries=2, remembered=2)
DETECTION_TASK = SMALL_SETTINGS.tasks[0]

_match_batch = jax.jit(jax.vmap(solve_assignment))


@pytest.fixture(scope="module")
def method():
    return get_smoke_onedrive()


@pytest.fixture(scope="module")
def params(method):
    return make_random_params(method)


@pytest.mark.parametrize("query_count", [5, 40])
def test_match_reaches_scipy_optimal_cost(query_count):
    rng = np.random.default_rng(0)
    costs, counts = rng.normal(0, 20, (60, 16, query_count)).astype(np.float32), np.arange(60) % 17
    costs[::3] = costs[::3].round(-1)  # Many ties.
    costs[0] = np.nan
    for cost, count, query_indices in zip(costs, counts, np.asarray(_match_batch(costs, counts)), strict=True):
        (rows,) = np.nonzero(query_indices < query_count)
        assert len(set(query_indices[rows])) == len(rows) == min(count, query_count)
        assert (rows < count).all()
        optimal_cost = cost[:count][linear_sum_assignment(cost[:count])].sum()
        assert cost[rows, query_indices[rows]].sum() == pytest.approx(optimal_cost, abs=1e-3)


def test_match_terminates_on_non_finite_costs():
    costs = np.array([[np.nan, np.inf, -np.inf]] * 2, np.float32)
    assert len(set(jax.jit(solve_assignment)(costs, 2).tolist()) - {3}) == 2


def test_detection_loss_matches_paper():
    rng, task = np.random.default_rng(0), DETECTION_TASK
    samples = [*get_driving_sequences()[:5], dataclasses.replace(get_driving_sequences()[0], scene=None)]
    batch = collate_examples([targets.encode_task_targets(sample, task, 50) for sample in samples])
    batch["detection_is_valid"][0, :, 8:] = False
    output = heads.DetectionOutput(*rng.normal(0, 3, (2, 2, len(samples), task.query_count, 10)).astype(np.float32))
    weights, expected = np.array([2, 2, 1, 1, 1, 1, 1, 1, 1, 1]) * 0.25, 0
    for layer, index in np.ndindex(2, 5):
        count, p = batch["detection_count"][index], 1 / (1 + np.exp(-output.logits[layer, index].astype(float)))
        positive_loss, negative_loss = -0.25 * (1 - p) ** 2 * np.log(p), -0.75 * p**2 * np.log(1 - p)
        values, is_valid, labels = (
            batch[f"detection_{key}"][index, :count] for key in ("values", "is_valid", "labels")
        )
        errors = np.abs(values[:, None] - output.values[layer, index]) * weights * is_valid[:, None]
        class_costs = 2 * (positive_loss - negative_loss)[:, labels].T
        pairs = linear_sum_assignment(class_costs + errors[..., :8].sum(-1))
        expected += 2 * negative_loss.sum() + (class_costs + errors.sum(-1))[pairs].sum()
    total, weight = jax.device_get(jax.jit(heads.compute_set_loss, static_argnums=0)(task, output, batch))
    assert weight == batch["detection_count"].sum() > 3
    assert total == pytest.approx(expected, rel=1e-5)


def test_select_detections_inverts_target_encoding():
    sample = next(
        sample for sample in get_driving_sequences() if len(targets.find_visible_objects(sample, 50).boxes) > 1
    )
    objects, (values, labels) = (
        targets.find_visible_objects(sample, 50),
        targets.get_task_targets(sample, "detection", 50),
    )
    logits = np.where(np.eye(len(DETECTION_CLASSES))[labels], -np.arange(len(labels))[:, None], -99.0)
    output = heads.DetectionOutput(logits[None], values[None])
    detections = jax.device_get(jax.jit(heads.select_detections, static_argnums=0)(DETECTION_TASK, output))
    detections = {name: array[0, : len(labels)] for name, array in detections.items()}
    np.testing.assert_allclose(compute_box_corners(detections["boxes"]), compute_box_corners(objects.boxes), atol=1e-4)
    np.testing.assert_allclose(detections["velocities"], objects.velocities, atol=1e-5)
    np.testing.assert_array_equal(detections["labels"], objects.labels)


def test_plan_loss_regresses_only_nearest_mode():
    target = np.outer(np.arange(1, 7), [2.0, 0.0])
    modes = np.stack([target + 3, target + np.array([0.5, 0])])[None, None]
    output = heads.PlanHeadOutput(modes, np.zeros((1, 1, 2)), np.ones((1, 1, 74)))
    batch = {"waypoints": target[None], "has_plan": np.array([True])}
    losses = jax.device_get(jax.jit(heads.compute_plan_losses)(output, 0, batch))
    assert losses["plan"][0] == pytest.approx(0.5 * np.log(2) / 4 + 0.25 + 1)
    assert losses["comfort"][0] == pytest.approx(0.5 / 0.25 / 5 + 0.5 / 0.125 / 4)


def test_collision_loss_uses_signed_distance_to_box():
    rng = np.random.default_rng(0)
    boxes, path = rng.uniform(1, 4, (50, 1, 1, 7)), rng.uniform(-1, 6, (50, 1, 2))
    polygons, points = (
        shapely.polygons(compute_box_corners(boxes[:, 0, 0])[:, [0, 2, 6, 4], :2]),
        shapely.points(path[:, 0]),
    )
    signs = np.where(shapely.contains(polygons, points), -1, 1)
    expected = np.maximum(heads.MIN_CLEARANCE - signs * shapely.distance(shapely.boundary(polygons), points), 0)
    actual = jax.jit(heads.compute_collision_loss)(path, np.hstack([boxes, 0 * boxes]))
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_memory_points_keep_world_position(method):
    rng, settings = np.random.default_rng(0), dataclasses.replace(SMALL_SETTINGS, lane_queries=0)
    poses, points = [make_pose(*rng.uniform(-3, 3, 3)) for _ in range(4)], rng.uniform(-30, 30, (4, 1, 3, 1, 3))
    inputs = encode_inputs(method, get_driving_sequences()[:1], ())

    @jax.jit
    def run_frame(frame_metadata, state, points):
        queues = memory.read_memory(dataclasses.replace(inputs, extras=frame_metadata, memory=state))
        predictions = {"detection": (jnp.array([[0.2, 0.1, 0.9]]), jnp.ones((1, 3, 4)), points)}
        return memory.get_memory_queries(queues, DETECTION_TASK), memory.update_memory(
            queues, frame_metadata, predictions
        )

    state, queries = collate_examples([memory.make_initial_memory(settings, 4)]), []
    for time, pose, frame_points in zip((0.0, 0.5, 1.5, 2.0), poses, points, strict=True):
        frame_metadata = encode_frame_metadata(dataclasses.replace(get_driving_sequences()[0], pose=pose, time=time))
        frame_queries, state = jax.device_get(run_frame(collate_examples([frame_metadata]), state, frame_points))
        queries.append(jax.tree.map(lambda x: x[0], frame_queries))
    assert [int(frame_queries.is_filled.sum()) for frame_queries in queries] == [0, 2, 4, 4]
    transforms = [np.linalg.inv(poses[3]) @ poses[frame] for frame in (2, 1)]
    expected_points = [
        transform[:3, :3] @ points[frame, 0, query, 0] + transform[:3, 3]
        for transform, frame in zip(transforms, (2, 1), strict=True)
        for query in (2, 0)
    ]
    np.testing.assert_allclose(queries[3].points[:, 0], expected_points, atol=1e-4)
    expected_motion = [[age, *transform[:3].flat] for age, transform in zip((0.5, 1.5), transforms, strict=True)]
    np.testing.assert_allclose(queries[3].motion[::2], expected_motion, atol=1e-4)


def test_insert_queries_reserves_positions_for_memory_tokens():
    def make_tokens(count):
        return PositionedStates(np.ones((1, count, 1)), np.ones((1, count, 1)))

    sequence = DecoderInputs(np.zeros((1, 4, 1)), np.arange(4).reshape(1, 4, 1), (), None)
    queries = Queries({"detection": make_tokens(2), "plan": make_tokens(1)}, {}, {"detection": make_tokens(3)}, None)
    result = jax.device_get(jax.jit(insert_queries, static_argnums=1)(sequence, 2, queries))
    assert result.positions.ravel().tolist() == [0, 1, 2, 3, 7, 8, 9]
    assert result.x.ravel().tolist() == result.position_embedding.ravel().tolist() == [0, 0, 1, 1, 1, 0, 0]


def test_mixed_layer_matches_equations(method, params):
    config, rng, params = method.decoder.config, np.random.default_rng(0), jax.device_get(params)
    weights = params["decoder"]["layers_0"] | {
        name: params[name]["layers_0"] for name in ("query_attention", "lanes_ffn", "plan_ffn")
    }
    x, embedding, memory_states, memory_embedding = (
        rng.normal(size=(count, config.hidden_size)).astype(np.float32) for count in (8, 8, 2, 2)
    )
    layer = MixedLayer(config, QueryLayout(2, (("lanes_ffn", 3), ("plan_ffn", 1)), bidirectional_count=3))

    @jax.jit
    def run_layer(weights, x):
        context = SharedLayerInputs(
            compute_decoder_rope(config, np.zeros((1, 8), int)), position_embedding=embedding[None]
        )
        memory_tokens = PositionedStates(memory_states[None], memory_embedding[None])
        return layer.apply({"params": weights}, x[None], (context, memory_tokens), None)[0][0]

    actual = run_layer(weights, x)

    def apply_linear(w, x):
        return x @ w["weight"].T + w.get("bias", 0)

    def apply_norm(w, x):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + config.norm_eps) * w["weight"]

    def apply_ffn(w, x):
        gate = apply_linear(w["gate_proj"], x)
        return apply_linear(w["down_proj"], gate / (1 + np.exp(-gate)) * apply_linear(w["up_proj"], x))

    def apply_attention(w, queries, keys, values, mask=1):
        head_outputs = []
        for q, k, v in zip(*(np.split(y, config.num_heads, axis=1) for y in (queries, keys, values)), strict=True):
            scores = np.exp(q @ k.T / config.head_dim**0.5) * mask
            head_outputs.append(scores @ v / scores.sum(1, keepdims=True))
        return apply_linear(w["o_proj"], np.hstack(head_outputs))

    x, w = x.astype(float), weights["query_attention"]
    k, v = np.split(apply_linear(w["key_value"], np.vstack([x[2:5], memory_states])), 2, axis=1)
    q = apply_linear(w["query"], apply_norm(w["norm"], x[2:5]))
    x[2:5] += apply_attention(w, q + embedding[2:5], k + np.vstack([embedding[2:5], memory_embedding]), v)
    w = weights["self_attn"]
    q, k, v = (apply_linear(w[f"{name}_proj"], apply_norm(weights["input_layernorm"], x)) for name in "qkv")
    k, v = np.tile(k, config.num_heads), np.tile(v, config.num_heads)
    attended = apply_attention(w, q + embedding, k + embedding, v, np.tri(8))
    expected = x + attended + apply_ffn(weights["mlp"], apply_norm(weights["post_attention_layernorm"], x + attended))
    for name, span in (("lanes_ffn", slice(2, 5)), ("plan_ffn", slice(5, 6))):
        expected[span] = attended[span] + apply_ffn(
            weights[name], apply_norm(weights["input_layernorm"], attended[span])
        )
    np.testing.assert_allclose(actual, expected, atol=2e-5)


def test_count_vehicle_matches_counts_each_vehicle_once_within_range():
    true_centers = np.array([[10, 0], [20, 0], [29.5, 0], [40, 0.0]])
    predicted_centers = np.array([[10, 1.9], [10, 0], [20, 2.1], [31, 0], [40, 0], [50, 0]])
    expected = {"ground_truth": 3, "true_positives": 2, "false_positives": 2}
    assert count_vehicle_matches(predicted_centers, true_centers) == expected


def test_score_detections_is_perfect_for_ground_truth_boxes():
    def make_perception(sample):
        objects = targets.find_visible_objects(sample, 99)
        return {
            "boxes": objects.boxes,
            "labels": objects.labels,
            "scores": np.ones(len(objects.labels)),
            "lanes": np.add(sample.lanes[::-1], (0, 0.5, 0)),
        }

    scores = score_detections(map(make_perception, get_driving_sequences()), get_driving_sequences())
    assert (scores["vehicle_recall"], scores["vehicle_precision"], scores["lane_error"]) == (1, 1, pytest.approx(0.5))


def make_nuscenes_config(**overrides):
    """Returns the nuScenes preset, with a backbone of eight layers and a small hidden size."""
    config = make_onedrive_config("nuscenes", **overrides)
    config.model.text.update(
        hidden_size=16, intermediate_size=16, num_hidden_layers=8, num_attention_heads=2, tie_word_embeddings=False
    )
    config.model.vision.update(hidden_size=16, intermediate_size=16, depth=1, num_heads=1)
    return config


def test_real_frame_boxes_lie_on_rays_of_their_tokens(data):
    """The dataset's image coordinates of each box determine its token."""
    sample = load_nuscenes_sample(data)
    method = make_onedrive_experiment(
        make_nuscenes_config(), [dataclasses.replace(sample, lanes=np.zeros((0, 11, 3)))]
    ).method
    arrays, layout = method.processor.encode_example(sample, method.available_losses), method.processor.image_layout
    is_image = arrays["is_image"]
    assert (len(arrays["pixels"]), is_image.sum(), is_image[layout.positions].all()) == (18, 4608, True)
    assert [task.query_count for task in method.settings.tasks] == [900, 600]

    @jax.jit
    def compute_points(camera_rays, camera_positions):
        rays = compute_token_rays(camera_rays[None], layout.token_centers)
        return compute_frustum_points(rays, camera_positions[None], 64)[0]

    points = np.asarray(compute_points(arrays["camera_rays"], arrays["camera_positions"]))
    values, labels = (arrays[f"detection_{name}"][: arrays["detection_count"]] for name in ("values", "labels"))
    info, checked_count = read_nuscenes_info(data), 0
    class_names = {label: name for name, label in info["metainfo"]["categories"].items()}
    for view_index, view in enumerate(SURROUND_VIEWS):
        for box in info["data_list"][0]["cam_instances"][f"CAM_{view.upper()}"]:
            x, y = np.divide(box["center_2d"], (1600, 900))
            if 0 < x < 1 and 0 < y < 1 and box["depth"] < 40 and box["bbox_label_3d"] in class_names:
                ray = points[view_index, layout.token_grid[int(y * 16), int(x * 32)]]
                point = ray[0] + (ray[-1] - ray[0]) * (box["depth"] - 1) / (60.2 * 63 / 65)
                centers = values[labels == DETECTION_CLASSES.index(class_names[box["bbox_label_3d"]]), :3]
                focal_length = sample.cameras[view_index].intrinsics[0, 0]
                tolerance = box["depth"] * np.hypot(25, 28.2) / focal_length + 0.01
                assert np.linalg.norm(centers - point, axis=1).min() < tolerance
                checked_count += 1
    assert checked_count > 30


def build_stages(config, sample):
    """Returns the stages by name, and the paths of all parameters."""
    experiment = make_onedrive_experiment(config, [sample])
    paths = get_parameter_shapes(experiment.method, config)
    return {stage.name: stage for stage in build_experiment_stages(config, experiment, paths)}, set(paths)


def test_stages_freeze_same_parameters_as_recipe():
    sample = dataclasses.replace(get_driving_sequences()[0], questions=(("Why?", "So."),))
    stages, paths = build_stages(make_nuscenes_config(settings__views=1), sample)
    assert [sorted(stage.losses) for stage in stages.values()] == [
        ["detection", "lanes", "text"],
        ["plan", "text"],
        ["detection", "lanes", "plan", "text"],
    ]
    expected = {
        "decoder/layers_5/self_attn/k_proj/weight": "perception joint",
        "decoder/layers_6/self_attn/k_proj/weight": "",
        "decoder/layers_6/self_attn/k_proj/lora_a": "perception planning joint",
        "decoder/layers_0/mlp/up_proj/weight": "",
        "decoder/embed_tokens/weight": "",
        "decoder/lm_head/weight": "perception joint",
        "vision/multi_modal_projector/linear_1/weight": "perception joint",
        "vision/vision_tower/encoder/layer_0/mlp/fc1/weight": "joint",
        "lanes_ffn/layers_5/up_proj/weight": "perception joint",
        "plan_ffn/layers_5/up_proj/weight": "planning joint",
        "plan/head/net_0/weight": "planning joint",
    }
    assert expected.keys() <= paths
    assert {path: " ".join(name for name in stages if path in stages[name].trainable) for path in expected} == expected


def test_missing_label_source_disables_loss_with_warning(caplog):
    stages, paths = build_stages(
        make_onedrive_config(settings__question=""), dataclasses.replace(get_driving_sequences()[0], lanes=None)
    )
    assert sorted(stages["joint"].losses) == ["detection", "plan"]
    assert not any(path.startswith("lanes") for path in paths)
    messages = "lane loss and its queries are disabled", "text loss is disabled", "no CAN bus"
    assert all(message in caplog.text for message in messages)


def test_pretrained_settings_select_initial_params(method, params):
    def postprocess_params(loaded_names=(), **settings):
        """Returns the initial parameters, and the paths of the modules that differ from `params`."""
        result = method.with_settings(settings).postprocess_initial_params(params, loaded_names, jax.random.key(0))
        comparisons = jax.tree.leaves_with_path(jax.tree.map(np.array_equal, result, params))
        return result, {"/".join(entry.key for entry in path[:3]) for path, is_equal in comparisons if not is_equal}

    assert not postprocess_params()[1]
    assert postprocess_params(pretrained_attention=False)[1] == {"decoder/layers_0/self_attn"}
    copied = postprocess_params(pretrained_ffn=True)[0]["plan_ffn"]["layers_0"]
    assert jax.tree.all(jax.tree.map(np.array_equal, copied, params["decoder"]["layers_0"]["mlp"]))
    assert not postprocess_params(["plan_ffn"], pretrained_attention=False, pretrained_ffn=True)[1]


@pytest.mark.parametrize(
    "settings", [{"depths": 0}, {"remembered": 601}, {"anchors": 0}, {"waypoint_shape": (6, 4)}, {"think": True}]
)
def test_settings_name_invalid_setting(settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        OneDriveSettings(**settings)
