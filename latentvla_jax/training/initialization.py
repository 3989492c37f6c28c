"""Validates `init_from`, and creates a run's initial parameters from it or at random.

`init_from` is a pretrained backbone or the export of any method. No parameter is materialized unsharded on a device.
"""

import logging
import zlib
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict
from jax.sharding import Mesh
from ml_collections import ConfigDict

from latentvla_jax.data.batch import Arrays
from latentvla_jax.layers.linear import Params, init_lora_params
from latentvla_jax.layers.sharding import FlatParams, get_param_sharding, get_tree_shardings
from latentvla_jax.methods import METHODS
from latentvla_jax.methods.base import Method
from latentvla_jax.methods.export import MANIFEST, open_method, read_export_assets
from latentvla_jax.training.frame_codebooks import (
    describe_codebook,
    get_codebook_id,
    get_frame_components,
    has_frame_loss,
    is_same_codebook,
)
from latentvla_jax.training.presets import MAIN
from latentvla_jax.training.stages import Stage
from latentvla_jax.utils.errors import InputError, make_unknown_name_error
from latentvla_jax.weights.backbone import read_backbone, read_tokenizer
from latentvla_jax.weights.components import Component, Path, check_unexpected_tensors, has_component, load_component
from latentvla_jax.weights.model_directory import ModelDirectory

log = logging.getLogger(__name__)


def has_added_tokens(method: Method) -> bool:
    """Returns whether the method's tokenizer is larger than that of `init_from`."""
    directory = method.backbone.directory
    return bool(directory and read_tokenizer(directory).get_vocab_size() < method.backbone.tokenizer.get_vocab_size())


def find_loadable_components(method: Method) -> list[str]:
    """Returns the names of the backbone's components and of the others that `init_from` has with matching shapes.

    Added tokens would shift or exceed the vocabulary of an auxiliary decoder, so then it is not loaded. Neither are
    components that generate the codes of another frame codebook than the data's.
    """
    if not (directory := method.backbone.directory):
        return []
    excluded_names = () if is_same_codebook(*_get_codebook_ids(directory, method)) else get_frame_components(method)
    return [
        name
        for name in method.component_names
        if name in MAIN or (name not in excluded_names and _has_compatible_tensors(directory, method, name))
    ]


def _get_codebook_ids(directory: ModelDirectory, method: Method) -> tuple[str, str]:
    """Returns the frame codebook of `init_from`, and that of the training data."""
    return get_codebook_id(read_export_assets(directory)), get_codebook_id(method.assets)


def _has_compatible_tensors(directory: ModelDirectory, method: Method, name: str) -> bool:
    component = method.get_component(name)
    if not has_component(directory, component) or (component.initialized_from and has_added_tokens(method)):
        return False
    return _has_matching_shapes(directory, component)


def _has_matching_shapes(directory: ModelDirectory, component: Component) -> bool:
    """Compares only the tensors that `directory` contains. Loading reports missing tensors."""
    expected = flatten_dict(component.shapes)
    shards = {directory.shards[name] for name in component.tensor_paths if name in directory.shards}
    stored = {name: shape for shard in shards for name, shape in directory.read_shapes(shard).items()}
    return all(stored[name] == expected[path].shape for name, path in component.tensor_paths.items() if name in stored)


def merge_pretrained_assets(fitted_assets: Arrays, directory: ModelDirectory, encoding_name: str) -> Arrays:
    """Returns `fitted_assets`, overridden by those that the weights in `directory` were trained with.

    A stored asset of another shape belongs to a component that is not loaded, and is ignored. The assets of the
    trajectory encoding `encoding_name` are used in any shape, because the decoder's tokens depend on them.
    """
    retained = {
        name: array
        for name, array in read_export_assets(directory).items()
        if name in fitted_assets and (array.shape == fitted_assets[name].shape or name.startswith(f"{encoding_name}_"))
    }
    if retained:
        log.info("Using the %s of init_from", ", ".join(sorted(retained)))
    return {**fitted_assets, **retained}


def validate_init_checkpoint(method: Method, stages: Sequence[Stage]) -> None:
    """Raises InputError if `stages` cannot start from `init_from`, and logs the components that are not loaded."""
    if not (directory := method.backbone.directory):
        return
    names_by_prefix = {
        prefix: name
        for method_class in (*METHODS.values(), type(method))
        for name, prefix in method_class.tensor_prefixes.items()
    }
    if directory.find_file(MANIFEST):
        _check_grpo_answer_format(directory, method, stages)
    else:  # The model may depend on another program's tensors, such as unmerged adapters.
        check_unexpected_tensors(directory, (*method.backbone.tensor_prefixes, *names_by_prefix))
    _check_frame_codebook(directory, method, stages)

    def get_component_name(tensor_name: str) -> str:
        names = (name for prefix, name in names_by_prefix.items() if tensor_name.startswith(prefix))
        return next(names, tensor_name.partition(".")[0])

    auxiliary_prefixes = (
        method.get_component(name).tensor_prefix for name in find_loadable_components(method) if name not in MAIN
    )
    loaded_prefixes = (*method.backbone.tensor_prefixes, *auxiliary_prefixes)
    skipped = {get_component_name(name) for name in directory.shards if not name.startswith(loaded_prefixes)}
    if unused := sorted(skipped - set(method.component_names)):
        log.info("Not loading %s from %s: unused by this run", ", ".join(unused), directory.name)
    if mismatched := sorted(skipped & set(method.component_names)):
        log.warning(
            "Not loading %s from %s: the shapes, vocabulary or codebook differ", ", ".join(mismatched), directory.name
        )


def _check_frame_codebook(directory: ModelDirectory, method: Method, stages: Sequence[Stage]) -> None:
    """Raises if a stage would continue to train the frame decoder of `init_from` on the codes of another codebook."""
    stage = next((stage for stage in stages if has_frame_loss(method, stage)), None)
    model_id, data_id = _get_codebook_ids(directory, method)
    if not stage or is_same_codebook(model_id, data_id):
        return
    name = get_frame_components(method)[0]
    if _has_compatible_tensors(directory, method, name):
        raise InputError(
            f"Stage {stage.name} would train the {name} of init_from={directory.name} on the codes of another "
            f"codebook: it was trained with {describe_codebook(model_id)}, and the training data uses "
            f"{describe_codebook(data_id)}. Prepare the data with the model's --frame_tokenizer, or pass "
            f"--config.settings.{name}=false."
        )


def _check_grpo_answer_format(directory: ModelDirectory, method: Method, stages: Sequence[Stage]) -> None:
    """If GRPO is the first stage to train the decoder, the export must already generate the run's answer format."""
    decoder_stages = [stage for stage in stages if any(path.startswith("decoder/") for path in stage.trainable)]
    if not (decoder_stages and decoder_stages[0].grpo):
        return
    stage = decoder_stages[0]
    stored_method, stage_method = open_method(directory, None, {}), method.with_settings(stage.settings)
    if stored_method.plan_output == "answer" and _get_answer_format(stored_method) == _get_answer_format(stage_method):
        return
    hint = f"Use the {stored_method.name} config"
    if stored_method.name == stage_method.name:
        hint = f"Set --config.settings to the values in its {MANIFEST}"
    raise InputError(
        f"Stage {stage.name} would sample answers in a format that {directory.name} was not trained to generate. "
        f"{hint}, or put a supervised stage first in stage_order."
    )


def _get_answer_format(method: Method) -> tuple:
    settings = method.settings
    return (
        method.processor.get_assistant_prefix(),
        settings.think,
        method.processor.encoding.tokens,
        method.latent_pass_count,
        method.available_outputs["answer"],
    )


def get_parameter_shapes(method: Method, config: ConfigDict) -> dict[str, jax.ShapeDtypeStruct]:
    """Returns the float32 spec of every parameter, including LoRA adapters, by path."""
    shapes = {name: method.get_component(name).shapes for name in method.component_names}
    adapter_shapes = jax.eval_shape(lambda: _init_adapters(method, config.lora, jax.random.key(0)))
    return flatten_dict(shapes, sep="/") | adapter_shapes


def get_trainable_dtype(method: Method, config: ConfigDict, path: str, leaf: Any) -> Any:
    """Returns `config.state_dtype` for the large components' matrices, and float32 for norms, biases and heads."""
    is_large_matrix = leaf.ndim > 1 and method.get_component(path.partition("/")[0]).compute_dtype
    return jnp.dtype(config.state_dtype if is_large_matrix else "float32")


def create_initial_params(method: Method, config: ConfigDict, mesh: Mesh, trained_paths: Collection[str]) -> FlatParams:
    """Returns the sharded parameters. `trained_paths` get their trainable dtype, and the rest their stored dtype."""
    init_directory, loaded_names = method.backbone.directory, find_loadable_components(method)

    def make_key(name: str) -> jax.Array:
        return jax.random.fold_in(jax.random.key(config.seed), zlib.crc32(name.encode()))

    def shard_tensor(path: Path, tensor: np.ndarray) -> jax.Array:
        sharding = get_param_sharding(mesh, "/".join(path), tensor.shape)
        return jax.make_array_from_callback(tensor.shape, sharding, lambda index: tensor[index])

    components: Params = {}
    for name in method.component_names:
        component = method.get_component(name)
        copy_params = _make_copy_function(component.shapes)
        if init_directory and name in loaded_names:
            log.info("Loading the %s from %s", name, init_directory.name)
            stored_component = _get_stored_component(method, name)
            components[name] = load_component(init_directory, stored_component, shard_tensor)
            if stored_component is not component:
                components[name] = _create_sharded(mesh, copy_params, components[name], make_key(name))
        elif component.initialized_from:
            log.info("Initializing the %s as a copy of the %s", name, component.initialized_from)
            components[name] = _create_sharded(
                mesh, copy_params, components[component.initialized_from], make_key(name)
            )
        else:
            log.info("Initializing the %s with random values", name)
            components[name] = _create_sharded(mesh, component.init, make_key(name))
    components = method.postprocess_initial_params(components, loaded_names, make_key("adjust"))
    params = flatten_dict(jax.device_put(components, get_tree_shardings(mesh, components)), sep="/")
    del components
    params |= _create_sharded(mesh, lambda key: _init_adapters(method, config.lora, key), make_key("lora"))
    for path in trained_paths:
        params[path] = params[path].astype(get_trainable_dtype(method, config, path, params[path]))
    return params


def _get_stored_component(method: Method, name: str) -> Component:
    """Returns the component with the vocabulary size that `init_from` stores, before the method adds tokens."""
    init_directory = method.backbone.directory
    if init_directory and name == "decoder":
        stored_config = read_backbone(init_directory).decoder_config
        if stored_config != method.decoder.config:
            return method.backbone.make_decoder_component(method.decoder.clone(config=stored_config))
    return method.get_component(name)


def _create_sharded(mesh: Mesh, create_params: Callable[..., Any], *args: Any) -> Any:
    """Returns `create_params(*args)`, computed directly into the parameter shardings."""
    return jax.jit(create_params, out_shardings=get_tree_shardings(mesh, jax.eval_shape(create_params, *args)))(*args)


def _make_copy_function(shapes: Params) -> Callable[[Params, jax.Array], Params]:
    """Returns a function that copies parameters into `shapes`.

    The additional rows of a larger embedding are sampled with the per-channel mean and std of the existing rows.
    """

    def copy_params(source: Params, key: jax.Array) -> Params:
        def copy_leaf(leaf: jax.Array, spec: jax.ShapeDtypeStruct) -> jax.Array:
            if leaf.shape == spec.shape:
                return jnp.copy(leaf)
            leaf_float32 = leaf.astype(jnp.float32)
            noise = jax.random.normal(key, (spec.shape[0] - len(leaf), leaf.shape[1]))
            return jnp.concatenate([leaf, (leaf_float32.mean(0) + leaf_float32.std(0) * noise).astype(leaf.dtype)])

        return jax.tree.map(copy_leaf, source, shapes)

    return copy_params


def _init_adapters(method: Method, lora: ConfigDict, key: jax.Array) -> FlatParams:
    if not lora.rank:
        return {}
    valid_names = [*MAIN, *method.tensor_prefixes]
    for name in set(lora.parts) - set(valid_names):
        raise make_unknown_name_error("component in lora.parts", name, valid_names)
    shapes = {name: method.get_component(name).shapes for name in method.component_names if name in lora.parts}
    return init_lora_params(flatten_dict(shapes, sep="/"), key, lora.rank, lora.alpha, lora.targets)
