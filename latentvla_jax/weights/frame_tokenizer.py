"""The Emu3.5 frame tokenizer, which converts between uint8 frames and grids of codes."""

import functools
import logging
import os
import pathlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.typing import ArrayLike

from latentvla_jax.data.images import read_pixels, resize_into
from latentvla_jax.data.sample import ImageInput
from latentvla_jax.layers.linear import Params
from latentvla_jax.models.ibq import IBQ, NORM_GROUPS, IBQConfig, compute_code_grid_shape
from latentvla_jax.utils.errors import InputError, add_error_context
from latentvla_jax.utils.safe_yaml import read_yaml
from latentvla_jax.weights.model_directory import ModelDirectory
from latentvla_jax.weights.torch_file import TorchCheckpoint

log = logging.getLogger(__name__)

RELEASED_FRAME_TOKENIZER = "BAAI/Emu3.5-VisionTokenizer"
MAX_CODES_PER_FRAME = 8192  # OneVL uses about 1,024, and the cost of attention is quadratic.
_MAX_CODEBOOK_SIZE = 10**6  # The text form of a code has six digits.
_MAX_CONFIG_BYTES = 1 << 20
_MAX_LEVELS, _MAX_BLOCKS = 8, 32
_ENCODER_MODULES = ("encoder", "quant_conv", "quantize.embedding")
_DECODER_MODULES = ("decoder", "post_quant_conv", "quantize.embedding")


class FrameTokenizer:
    """Processes one frame per device at a time. The encoder and the decoder are loaded on first use.

    Attributes:
        codebook_size: the number of codes.
        patch_size: the side, in pixels, of the square that one code represents.
        fingerprint: a digest of the weights.
    """

    def __init__(self, config: IBQConfig, tensors: TorchCheckpoint, devices: Sequence[Any]) -> None:
        self.module, self.codebook_size, self.patch_size = IBQ(config), config.codebook_size, config.patch_size
        self.fingerprint, self._tensors = tensors.fingerprint, tensors
        self._mesh = Mesh(np.array(devices), ("frames",))
        self._shapes = flatten_dict(
            jax.eval_shape(lambda: self.module.init(jax.random.key(0), method=IBQ.init_params))["params"]
        )
        _check_shapes(tensors, {".".join(path): leaf.shape for path, leaf in self._shapes.items()})
        self._loaded_params: dict[tuple[str, ...], jax.Array] = {}

    def compute_resized_shape(self, height: int, width: int) -> tuple[int, int]:
        """Returns the (height, width) at which OneVL tokenizes a frame: (384, 688) for any 16:9 frame."""
        rows, columns = compute_code_grid_shape(height, width, self.patch_size) if min(height, width) > 0 else (0, 0)
        if not rows or not columns:
            raise InputError(f"A {width}x{height} frame is too narrow for one row of {self.patch_size}-pixel patches.")
        return rows * self.patch_size, columns * self.patch_size

    def resize(self, image: ImageInput) -> np.ndarray:
        """Returns `image` as uint8 [height, width, 3], at the size from `compute_resized_shape`."""
        pixels = read_pixels(image)
        resized = np.empty((*self.compute_resized_shape(*pixels.shape[:2]), 3), np.uint8)
        resize_into(pixels, resized)
        return resized

    def encode(self, frames: ArrayLike) -> np.ndarray:
        """Maps uint8 [n, rows * patch_size, columns * patch_size, 3] to int32 [n, rows, columns], without resizing."""
        frames = np.asarray(frames)
        if frames.dtype != np.uint8 or frames.ndim != 4 or frames.shape[3] != 3:
            raise InputError(f"frames should be uint8 [n, height, width, 3], not {frames.dtype} {list(frames.shape)}.")
        height, width = frames.shape[1:3]
        if height % self.patch_size or width % self.patch_size:
            raise InputError(
                f"Frame size {width}x{height} is not a multiple of the patch size {self.patch_size}: resize it."
            )
        grid = _validate_grid(height // self.patch_size, width // self.patch_size)
        return self._map_over_devices(
            _encode_frames, _ENCODER_MODULES, frames, np.empty((len(frames), *grid), np.int32)
        )

    def decode(self, codes: ArrayLike) -> np.ndarray:
        """Maps integer `codes` [n, rows, columns] to uint8 [n, rows * patch_size, columns * patch_size, 3]."""
        codes = np.asarray(codes)
        if codes.dtype.kind not in "iu" or codes.ndim != 3:
            raise InputError(f"codes should be integers [n, rows, columns], not {codes.dtype} {list(codes.shape)}.")
        rows, columns = _validate_grid(*codes.shape[1:])
        if codes.size and not 0 <= codes.min() <= codes.max() < self.codebook_size:
            raise InputError(f"codes must be from 0 to {self.codebook_size - 1}, got {codes.min()} to {codes.max()}.")
        frames = np.empty((len(codes), rows * self.patch_size, columns * self.patch_size, 3), np.uint8)
        return self._map_over_devices(_decode_codes, _DECODER_MODULES, codes.astype(np.int32), frames)

    def load_params(self, modules: Sequence[str] = (*_ENCODER_MODULES, *_DECODER_MODULES)) -> Params:
        """Returns the float32 parameters of `modules`, replicated on all devices and read one tensor at a time."""
        paths = [path for path in self._shapes if path[0] in modules]
        for path in (path for path in paths if path not in self._loaded_params):
            tensor = self._tensors.read_tensor(".".join(path)).astype(np.float32, copy=False)
            replicated = jax.device_put(tensor, NamedSharding(self._mesh, PartitionSpec()))
            self._loaded_params[path] = jax.block_until_ready(replicated)
        return unflatten_dict({path: self._loaded_params[path] for path in paths})

    def _map_over_devices(
        self, function: Callable, modules: Sequence[str], inputs: np.ndarray, output: np.ndarray
    ) -> np.ndarray:
        params, device_count = self.load_params(modules), self._mesh.size
        sharding = NamedSharding(self._mesh, PartitionSpec("frames"))
        # The last batch is padded by repetition, so that one compilation serves any number of frames.
        starts = range(0, len(inputs), device_count)
        batches = (inputs.take(range(start, start + device_count), axis=0, mode="clip") for start in starts)
        results = [function(self.module, params, jax.device_put(batch, sharding)) for batch in batches]
        for start, result in zip(starts, results, strict=True):
            output[start : start + device_count] = np.asarray(result)[: len(output) - start]
        return output


@functools.partial(jax.jit, static_argnums=0)
def _encode_frames(module: IBQ, params: Params, frames: jax.Array) -> jax.Array:
    return module.bind({"params": params}).encode(frames / 127.5 - 1)


@functools.partial(jax.jit, static_argnums=0)
def _decode_codes(module: IBQ, params: Params, codes: jax.Array) -> jax.Array:
    images = module.bind({"params": params}).decode(codes)
    return jnp.clip((images + 1) * 127.5, 0, 255).astype(jnp.uint8)  # Truncates, like the official OneVL code.


def load_frame_tokenizer(
    location: str | os.PathLike = RELEASED_FRAME_TOKENIZER, devices: Sequence[Any] | None = None
) -> FrameTokenizer:
    """Loads `config.yaml` and `model.ckpt` from a directory or hub name. By default it uses all local devices."""
    directory = ModelDirectory(location)
    config_file = pathlib.Path(directory.get_file_path("config.yaml"))
    with add_error_context(f"{directory.name}/config.yaml"):
        config = read_ibq_config(config_file)
    log.info("Loading the frame tokenizer from %s", directory.name)
    tensors = TorchCheckpoint(directory.get_file_path("model.ckpt"), f"{directory.name}/model.ckpt")
    return FrameTokenizer(config, tensors, devices or jax.local_devices())


def read_ibq_config(path: pathlib.Path) -> IBQConfig:
    """Parses `config.yaml`. Like the official loader, it ignores the keys that only training uses."""
    config = read_yaml(path, _MAX_CONFIG_BYTES)
    if not isinstance(config, dict) or not isinstance(autoencoder_config := config.get("ddconfig"), dict):
        raise InputError("The file must contain `n_embed`, `embed_dim` and `ddconfig`.")
    multipliers, attention_resolutions = autoencoder_config.get("ch_mult"), autoencoder_config.get("attn_resolutions")
    if (
        not isinstance(multipliers, list)
        or not 0 < len(multipliers) <= _MAX_LEVELS
        or not isinstance(attention_resolutions, list)
    ):
        raise InputError(f"`ch_mult` should be a list of 1 to {_MAX_LEVELS} numbers, and `attn_resolutions` a list.")
    level_channels = tuple(
        _validate_size(autoencoder_config.get("ch"), "ch") * _validate_size(multiplier, "ch_mult", 64)
        for multiplier in multipliers
    )
    if any(channels % NORM_GROUPS for channels in level_channels):
        raise InputError(f"`ch` times `ch_mult` should be multiples of {NORM_GROUPS}, not {list(level_channels)}.")
    resolution = _validate_size(autoencoder_config.get("resolution"), "resolution")
    return IBQConfig(
        codebook_size=_validate_size(config.get("n_embed"), "n_embed", _MAX_CODEBOOK_SIZE),
        code_dim=_validate_size(config.get("embed_dim"), "embed_dim"),
        latent_channels=_validate_size(autoencoder_config.get("z_channels"), "z_channels"),
        level_channels=level_channels,
        num_res_blocks=_validate_size(autoencoder_config.get("num_res_blocks"), "num_res_blocks", _MAX_BLOCKS),
        attention_levels=tuple(
            level for level in range(len(level_channels)) if resolution >> level in attention_resolutions
        ),
    )


def _validate_size(value: Any, key: str, maximum: int = 16_384) -> int:
    if type(value) is not int or not 0 < value <= maximum:
        raise InputError(f"`{key}` must be an integer from 1 to {maximum:,}.")
    return value


def _validate_grid(rows: int, columns: int) -> tuple[int, int]:
    if not 0 < rows * columns <= MAX_CODES_PER_FRAME:
        raise InputError(f"A frame must have 1 to {MAX_CODES_PER_FRAME:,} codes, got {rows}*{columns}.")
    return rows, columns


def _check_shapes(tensors: TorchCheckpoint, expected: dict[str, tuple[int, ...]]) -> None:
    stored = tensors.shapes
    if mismatches := sorted(name for name in stored.keys() | expected.keys() if stored.get(name) != expected.get(name)):
        name = mismatches[0]
        first_mismatch = f"{name} is {stored.get(name, 'absent')} and should be {expected.get(name, 'absent')}"
        raise InputError(f"{tensors.name} does not match config.yaml in {len(mismatches)} tensor(s): {first_mismatch}.")
