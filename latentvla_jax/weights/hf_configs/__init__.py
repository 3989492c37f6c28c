"""The backbone families, keyed by the `model_type` of their `config.json`."""

from latentvla_jax.weights.hf_configs.base import BackboneFamily
from latentvla_jax.weights.hf_configs.internvl import InternVL
from latentvla_jax.weights.hf_configs.qwen_vl import Qwen3VL, Qwen25VL
from latentvla_jax.weights.hf_configs.smolvlm import SmolVLM, SmolVLM2

BACKBONE_FAMILIES: dict[str, BackboneFamily] = {
    family.name: family for family in (Qwen3VL(), Qwen25VL(), InternVL(), SmolVLM(), SmolVLM2())
}
