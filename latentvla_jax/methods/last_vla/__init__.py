"""LaST-VLA (arXiv 2603.01928): prefilled latents, distilled from a video model and a 3-D model."""

from latentvla_jax.methods.last_vla.method import LastVLA

__all__ = ["LastVLA"]
