import dataclasses
import json
import logging
import os
import random
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from latentvla_jax.cli.main import main
from latentvla_jax.data.images import read_pixels
from latentvla_jax.data.sources import open_samples
from latentvla_jax.data.teachers import TEACHER_CLASSES, teacher_array
from latentvla_jax.prepare.run import prepare
from latentvla_jax.prepare.teacher_models import DepthTeacher, FeatureTeacher, _is_metric
from latentvla_jax.prepare.teachers import TeacherOptions
from latentvla_jax.utils.errors import InputError
from tests.fixtures.driving_logs import make_log_dataset, make_noise_image, make_straight_frames

FRAMES = [
    dataclasses.replace(frame, images=frame.images | {"left": make_noise_image(index)})
    for index, frame in enumerate(make_straight_frames(13))
]
VIEWS = ("front", "left")
MEAN, STD = np.array([0.4, 0.5, 0.6]), np.array([0.2, 0.3, 0.4])
SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}


def prepare_with_teachers(directory, **options):
    prepare(
        directory, make_log_dataset(a=FRAMES), frame_tokenizer="none", views=VIEWS, teachers=TeacherOptions(**options)
    )
    return open_samples(str(directory))


@pytest.fixture
def transformers():
    pytest.importorskip("torch").manual_seed(0)
    return pytest.importorskip("transformers")


def save_model(model, directory, **processor):
    model.eval().requires_grad_(False).save_pretrained(directory)
    settings = {"image_mean": MEAN.tolist(), "image_std": STD.tolist(), **processor}
    (directory / "preprocessor_config.json").write_text(json.dumps(settings))
    return str(directory)


def to_pixel_values(frame):
    import torch

    return torch.tensor((frame / 255 - MEAN) / STD, dtype=torch.float32).permute(2, 0, 1)[None]


def test_dinov3_returns_patches_of_expected_frames(transformers, tmp_path, caplog):
    model = transformers.DINOv3ViTModel(transformers.DINOv3ViTConfig(num_register_tokens=4, patch_size=16, **SMALL))
    models = dict.fromkeys(("features", "geometry", "dynamics"), save_model(model, tmp_path / "dino"))
    with caplog.at_level(logging.INFO, "latentvla_jax"):
        first, second = prepare_with_teachers(tmp_path / "records", models=models, input_size=(64, 32))

    def compute_patches(step, view="front"):
        return model(to_pixel_values(FRAMES[step].images[view])).last_hidden_state[0, 5:].reshape(2, 4, 16).numpy()

    expected = {
        "features": [compute_patches(4), compute_patches(4, "left")],
        "geometry": compute_patches(4),
        "dynamics": [compute_patches(6), compute_patches(9), compute_patches(12)],
    }
    for name, array in expected.items():
        assert second.teachers[name].dtype == np.float16
        np.testing.assert_allclose(teacher_array(second, name), array, atol=2e-3)
    assert sum(array.nbytes for sample in (first, second) for array in sample.teachers.values()) == 3072
    assert "about 3.07kB" in caplog.text

    model.norm.bias += 1
    save_model(model, tmp_path / "dino")
    with pytest.raises(InputError, match="made with a different --features"):
        prepare_with_teachers(tmp_path / "records", models=models, input_size=(64, 32))


@pytest.mark.parametrize("architecture", ["ViT", "SiglipVision", "Swin", "ResNet"])
def test_features_returns_grid_for_other_architectures(transformers, tmp_path, architecture):
    settings = {
        "Swin": {"embed_dim": 8, "depths": [1, 1], "num_heads": [1, 1], "window_size": 2},
        "ResNet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
    }.get(architecture, SMALL | {"patch_size": 8, "image_size": 16})
    model = getattr(transformers, f"{architecture}Model")(getattr(transformers, f"{architecture}Config")(**settings))
    assert FeatureTeacher(save_model(model, tmp_path), (66, 30))(make_noise_image(0)).shape == (4, 8, 16)


def test_features_rejects_text_model_and_remote_code(transformers, tmp_path):
    text = save_model(transformers.BertModel(transformers.BertConfig(vocab_size=8, **SMALL)), tmp_path / "text")
    with pytest.raises(InputError, match=r"--features=.*not a vision model"):
        prepare_with_teachers(tmp_path / "out", models={"features": text})
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}
    (tmp_path / "text/config.json").write_text(json.dumps(config))
    (tmp_path / "text/own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(InputError, match="cannot be loaded"):
        prepare_with_teachers(tmp_path / "out", models={"features": text})
    assert not (tmp_path / "ran").exists() and not (tmp_path / "out").exists()


def make_depth_anything(transformers, directory, depth_type):
    backbone = transformers.Dinov2Config(
        hidden_size=16, num_hidden_layers=4, num_attention_heads=2, patch_size=8, out_indices=[1, 2, 3, 4]
    )
    backbone.reshape_hidden_states = False
    sizes = {"reassemble_hidden_size": 16, "neck_hidden_sizes": [4] * 4, "fusion_hidden_size": 8, "head_hidden_size": 4}
    config = transformers.DepthAnythingConfig(
        backbone_config=backbone,
        patch_size=8,
        depth_estimation_type=depth_type,
        max_depth=80,
        initializer_range=0.2,
        **sizes,
    )
    model = transformers.DepthAnythingForDepthEstimation(config)
    return model, save_model(model, directory, image_processor_type="DPTImageProcessor", do_resize=False)


def test_depth_accepts_metric_and_rejects_relative_models(transformers, tmp_path):
    model, directory = make_depth_anything(transformers, tmp_path / "metric", "metric")
    sample = prepare_with_teachers(tmp_path / "records", models={"depth": directory}, map_size=(32, 16))[0]
    expected = np.stack(
        [model(to_pixel_values(FRAMES[3].images[view])).predicted_depth[0, 1::2, 1::2] for view in VIEWS]
    )
    assert expected.std() > 0.5
    np.testing.assert_allclose(teacher_array(sample, "depth"), expected, rtol=1e-3, atol=1e-3)
    with pytest.raises(InputError, match="relative"):
        DepthTeacher(make_depth_anything(transformers, tmp_path / "relative", "relative")[1])


def test_depth_pro_is_metric_only_with_fov_head(transformers):
    assert [_is_metric(transformers.DepthProConfig(use_fov_model=fov)) for fov in (False, True)] == [False, True]


def test_depth_supports_glpn(transformers, tmp_path):
    stages = {"depths": [1] * 4, "hidden_sizes": [4, 4, 4, 4], "num_attention_heads": [1] * 4, "decoder_hidden_size": 4}
    model = transformers.GLPNForDepthEstimation(transformers.GLPNConfig(max_depth=80, **stages))
    depth = DepthTeacher(save_model(model, tmp_path, image_processor_type="GLPNImageProcessor"))(
        make_noise_image(0, (40, 70))
    )
    np.testing.assert_allclose(depth, np.full((40, 70), 40), atol=0.5)  # An untrained model predicts half of max_depth.


def test_sam3_later_classes_overwrite_earlier_classes(transformers, tmp_path):
    import tokenizers
    import torch
    from transformers.models.sam3.modeling_sam3 import Sam3Model

    words = ["pad", *sorted({word for name in TEACHER_CLASSES for word in name.split()})]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "pad"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="pad").save_pretrained(tmp_path / "sam")
    block = {"hidden_size": 16, "num_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    tower = SMALL | {
        "model_type": "sam3_vit_model",
        "image_size": 32,
        "pretrain_image_size": 32,
        "patch_size": 8,
        "window_size": 2,
    }
    config = transformers.Sam3Config(
        vision_config={"backbone_config": tower | {"global_attn_indexes": [0]}, "fpn_hidden_size": 16},
        text_config=SMALL | {"vocab_size": len(words), "max_position_embeddings": 32, "projection_dim": 16},
        geometry_encoder_config=block,
        detr_encoder_config=block,
        detr_decoder_config=block | {"num_queries": 4},
        mask_decoder_config={"hidden_size": 16, "num_attention_heads": 2},
    )

    def compute_expected_labels(model, view):
        """Returns labels computed per prompt and instance, and the number of instances below the threshold."""
        labels, dropped = np.zeros((16, 16), np.uint8), 0
        frame = np.asarray(Image.fromarray(FRAMES[3].images[view]).resize((32, 32), Image.Resampling.BILINEAR))
        for label, name in enumerate(TEACHER_CLASSES[1:], start=1):
            ids = torch.tensor([[*map(words.index, name.split()), *[0] * 32][:32]])
            outputs = model(pixel_values=to_pixel_values(frame), input_ids=ids, attention_mask=(ids > 0).long())
            for logit, mask in zip(outputs.pred_logits[0], outputs.pred_masks[0], strict=True):
                if logit.sigmoid() * outputs.presence_logits.sigmoid() > 0.5:
                    labels[mask.numpy() > 0] = label
                else:
                    dropped += 1
        return labels, dropped

    model = Sam3Model(config).eval().requires_grad_(False)
    for seed in range(1, 300):  # Most random models find nothing, or everything.
        torch.manual_seed(seed)
        for weights in (weights for weights in model.parameters() if weights.ndim > 1):
            torch.nn.init.normal_(weights, std=0.4)
        front, dropped = compute_expected_labels(model, "front")
        if len(np.unique(front)) > 2 and dropped:
            break
    else:
        pytest.fail("no random model found several classes")
    sample = prepare_with_teachers(
        tmp_path / "records", models={"classes": save_model(model, tmp_path / "sam")}, map_size=(16, 16)
    )[0]
    np.testing.assert_array_equal(teacher_array(sample, "classes"), [front, compute_expected_labels(model, "left")[0]])


def test_real_dinov2_features_are_semantic(transformers, data, tmp_path):
    name = "facebook/dinov2-small"
    fetch = f"import huggingface_hub as h; h.snapshot_download({name!r}, allow_patterns=['*.json', '*.safetensors'])"
    online = {key: value for key, value in os.environ.items() if key != "HF_HUB_OFFLINE"}
    if subprocess.run([sys.executable, "-c", fetch], env=online, capture_output=True, timeout=600).returncode:
        pytest.skip(f"could not download {name}")
    flags = f"--features={name}", "--teacher_input=336x196", "--frame_tokenizer=none", f"--output={tmp_path}"
    main(["prepare", "rows", f"--split={data}/navsim/train.jsonl", f"--root={data}/navsim", *flags])
    samples = open_samples(str(tmp_path))
    (grid,), (other,) = (teacher_array(samples[index], "features") for index in (0, 1))
    assert grid.shape == (14, 24, 384)

    def compute_cosine_similarity(a, b):
        return np.mean((a * b).sum(-1) / np.linalg.norm(a, axis=-1) / np.linalg.norm(b, axis=-1))

    # Trained features separate road from sky across scenes, and flip with the image.
    assert compute_cosine_similarity(grid[-1], other[-1]) > compute_cosine_similarity(grid[-1], other[0]) + 0.2
    mirrored = FeatureTeacher(name, (336, 196))(read_pixels(samples[0].images[0])[:, ::-1])
    assert compute_cosine_similarity(grid, mirrored[:, ::-1]) > compute_cosine_similarity(grid, mirrored) + 0.1


def write_teacher_arrays(directory):
    rng = np.random.default_rng(0)
    arrays = {
        "geometry": rng.normal(size=(4, 6, 5)),
        "dynamics": 1e6 * rng.normal(size=(3, 2, 2, 4)).astype(np.float32),
        "depth": rng.uniform(0, 80, (2, 6, 9)),
        "classes": rng.integers(0, 7, (2, 6, 9)),
    }
    for name, array in arrays.items():
        (directory / name).mkdir(parents=True)
        for token in ("a3", "a4"):
            np.save(directory / name / token, array)
    return arrays


def test_precomputed_arrays_are_matched_by_token_and_resized(tmp_path):
    arrays = write_teacher_arrays(tmp_path / "own")
    np.save(tmp_path / "own/geometry/a4", 2 * arrays["geometry"])
    _, sample = prepare_with_teachers(tmp_path / "out", arrays=tmp_path / "own", grid_size=(4, 2), map_size=(3, 2))
    stored = {name: array.dtype.name for name, array in sample.teachers.items()}
    assert stored == {"classes": "uint8", "depth": "float16", "dynamics": "float32", "geometry": "float16"}
    means = arrays["geometry"].repeat(2, axis=1).reshape(2, 2, 4, 3, 5).mean((1, 3))
    np.testing.assert_allclose(teacher_array(sample, "geometry"), 2 * means, atol=2e-3)
    np.testing.assert_allclose(teacher_array(sample, "depth"), arrays["depth"][:, 1::3, 1::3], rtol=1e-3)
    np.testing.assert_array_equal(teacher_array(sample, "classes"), arrays["classes"][:, 1::3, 1::3])
    with pytest.raises(InputError, match="different --grid_size and --map_size"):
        prepare_with_teachers(tmp_path / "out", arrays=tmp_path / "own")


@pytest.mark.parametrize(
    ("corrupt_file", "message"),
    [
        (lambda path: path.unlink(), r"\(a4\): --teacher_arrays: found no .*a4.npy"),
        (lambda path: np.save(path, np.array([{}])), "a4.npy: The file is not one array of numbers"),
        (lambda path: np.save(path, np.ones((4, 6, 7))), r"a4.npy: .*\[4, 6, 7\] here, but \[4, 6, 5\]"),
        (lambda path: np.save(path, np.full((4, 6, 5), np.nan)), "a4.npy: .*finite"),
    ],
)
def test_invalid_array_file_is_reported_and_run_resumes(tmp_path, corrupt_file, message):
    arrays = write_teacher_arrays(tmp_path / "own")
    corrupt_file(tmp_path / "own/geometry/a4.npy")
    with pytest.raises(InputError, match=message):
        prepare_with_teachers(tmp_path / "out", arrays=tmp_path / "own")
    np.save(tmp_path / "own/geometry/a4.npy", arrays["geometry"])
    assert len(prepare_with_teachers(tmp_path / "out", arrays=tmp_path / "own")) == 2


@pytest.mark.filterwarnings("ignore")
def test_fuzzed_array_header_raises_only_input_error(tmp_path):
    from latentvla_jax.data.sample import Sample
    from latentvla_jax.prepare.teachers import TeacherArraySource

    write_teacher_arrays(tmp_path)
    rng, path, error_count = random.Random(0), tmp_path / "geometry/a3.npy", 0
    valid_bytes, teachers = path.read_bytes(), TeacherArraySource(TeacherOptions(arrays=tmp_path))
    for _ in range(200):
        corrupt = bytearray(valid_bytes)
        corrupt[rng.randrange(80)] = rng.randrange(256)
        path.write_bytes(corrupt)
        try:
            teachers(Sample("here", [b"", b""], "", token="a3"))
        except InputError:
            error_count += 1
    assert error_count > 150


def test_prepare_rejects_adding_teachers_or_views_to_existing_records(tmp_path):
    write_teacher_arrays(tmp_path / "own")
    prepare(tmp_path / "out", make_log_dataset(a=FRAMES), frame_tokenizer="none")
    with pytest.raises(InputError, match="different --views and --teacher_arrays"):
        prepare_with_teachers(tmp_path / "out", arrays=tmp_path / "own")
