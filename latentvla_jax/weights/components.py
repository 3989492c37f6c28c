"""A model's components, the names of their tensors, and the loading of their parameters."""

import dataclasses
import functools
import re
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from latentvla_jax.layers.linear import Params
from latentvla_jax.utils.errors import InputError
from latentvla_jax.weights.model_directory import LM_HEAD_TENSOR, ModelDirectory

VISION_SCOPE = "model.visual."
DECODER_SCOPE = "model.language_model."

_LIST_INDEX = re.compile(r"(?<!multi_modal_projector\.linear)_(\d+)\.")  # InternVL's `linear_1` is a plain name.
_READER_THREAD_COUNT = 4

Path = tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Component:
    """A Flax module that is loaded, frozen or disabled as a unit.

    Attributes:
        module: any Linen module whose only variables are parameters.
        example_inputs: the arguments with which `module` is initialized. A `jax.ShapeDtypeStruct` represents zeros.
        init_method: the method of `module` that receives `example_inputs`. It must use every parameter.
        tensor_prefix: the start of its tensors' names in a model directory.
        scope: what follows `tensor_prefix`, for the vision tower or the decoder of a backbone.
        branches: what follows `scope`, if other components have the same scope.
        initialized_from: the component that it copies if `init_from` does not have it. None means random values.
        is_transformer: `module` is built from this library's transformer layers, whose weights `Planner` may fuse and
            quantize.
    """

    module: nn.Module
    example_inputs: tuple[Any, ...] = ()
    _: dataclasses.KW_ONLY
    init_method: str = "__call__"
    tensor_prefix: str = ""
    scope: str = ""
    branches: tuple[str, ...] = ("",)
    initialized_from: str | None = None
    is_transformer: bool = False

    def init(self, key: jax.Array) -> Params:
        def make_example(leaf: Any) -> Any:
            return jnp.zeros(leaf.shape, leaf.dtype) if isinstance(leaf, jax.ShapeDtypeStruct) else leaf

        variables = self.module.init(key, *jax.tree.map(make_example, self.example_inputs), method=self.init_method)
        if set(variables) != {"params"}:
            raise InputError(
                f"{type(self.module).__name__} has the variable collections {sorted(variables)}, "
                "but a component must have 'params' and no other."
            )
        return dict(variables["params"])

    @functools.cached_property
    def shapes(self) -> Params:
        return jax.eval_shape(lambda: self.init(jax.random.key(0)))

    @property
    def compute_dtype(self) -> Any:
        """The module's `dtype`. It is None for small heads, whose weights are never cast."""
        return getattr(self.module, "dtype", None)

    def get_tensor_name(self, path: Path) -> str:
        """("layers_3", "mlp", "up_proj", "weight") -> "model.language_model.layers.3.mlp.up_proj.weight"."""
        name = _LIST_INDEX.sub(r".\1.", ".".join(path))
        return self.tensor_prefix + (name if name == LM_HEAD_TENSOR else self.scope + name)

    @functools.cached_property
    def tensor_paths(self) -> dict[str, Path]:
        """The parameter path of each tensor name."""
        return {self.get_tensor_name(path): path for path in flatten_dict(self.shapes)}

    def owns_tensor(self, name: str) -> bool:
        is_lm_head = self.scope == DECODER_SCOPE and name == self.tensor_prefix + LM_HEAD_TENSOR
        return is_lm_head or name.startswith(tuple(self.tensor_prefix + self.scope + b for b in self.branches))

    @property
    def unused_tower_prefix(self) -> str | None:
        """The prefix of the unused vision tower that OneVL's checkpoints store with each auxiliary decoder."""
        return self.tensor_prefix + VISION_SCOPE if self.tensor_prefix and self.scope == DECODER_SCOPE else None


def has_component(directory: ModelDirectory, component: Component) -> bool:
    return any(component.owns_tensor(name) for name in directory.shards)


def check_unexpected_tensors(directory: ModelDirectory, prefixes: Iterable[str]) -> None:
    """Raises `InputError` if a tensor's name starts with none of `prefixes`."""
    valid_prefixes = tuple(prefixes)
    _raise_for_tensors(
        directory, "has unexpected tensors", [name for name in directory.shards if not name.startswith(valid_prefixes)]
    )


def load_component(
    directory: ModelDirectory,
    component: Component,
    put_on_device: Callable[[Path, np.ndarray], jax.Array],
    dtype: Any = None,
) -> Params:
    """Reads one component's parameters. `put_on_device` transfers each tensor before more are read.

    Matrices are cast to `dtype` if it is set. Biases and norm weights keep their stored dtype.
    """
    _validate_component_tensors(directory, component)

    def load_tensor(name: str) -> jax.Array:
        array = put_on_device(component.tensor_paths[name], directory.read_tensor(name))
        return jax.block_until_ready(array.astype(dtype) if dtype and array.ndim > 1 else array)

    with ThreadPoolExecutor(_READER_THREAD_COUNT) as pool:
        loaded = dict(zip(component.tensor_paths.values(), pool.map(load_tensor, component.tensor_paths), strict=True))
    directory.delete_local_copies()
    return unflatten_dict(loaded)


def _validate_component_tensors(directory: ModelDirectory, component: Component) -> None:
    indexed_shards = {name: shard for name, shard in directory.shards.items() if component.owns_tensor(name)}
    stored_shapes = {
        name: shape
        for shard in set(indexed_shards.values())
        for name, shape in directory.read_shapes(shard).items()
        if component.owns_tensor(name) and indexed_shards.get(name, shard) == shard
    }
    _raise_for_tensors(
        directory, "is missing tensors", component.tensor_paths.keys() - (stored_shapes.keys() & indexed_shards.keys())
    )
    unexpected = stored_shapes.keys() - component.tensor_paths.keys()
    lm_head_name = component.tensor_prefix + LM_HEAD_TENSOR
    _raise_for_tensors(directory, "has unexpected tensors", unexpected - {lm_head_name})
    expected = flatten_dict(component.shapes)
    shape_mismatches = [
        f"{name} is {list(stored_shapes[name])} instead of {list(expected[path].shape)}"
        for name, path in component.tensor_paths.items()
        if stored_shapes[name] != expected[path].shape
    ]
    _raise_for_tensors(directory, "has tensors that do not match its config", shape_mismatches)
    if lm_head_name in unexpected and lm_head_name in indexed_shards:
        embedding = component.get_tensor_name(("embed_tokens", "weight"))
        if not directory.are_tensors_equal(lm_head_name, embedding):
            raise InputError(f"{directory.name}: config.json ties {lm_head_name} to {embedding}, but they differ.")


def _raise_for_tensors(directory: ModelDirectory, problem: str, names: Collection[str]) -> None:
    if names:
        suffix = f" and {len(names) - 5} more" if len(names) > 5 else ""
        raise InputError(f"{directory.name} {problem}: {', '.join(sorted(names)[:5])}{suffix}.")
