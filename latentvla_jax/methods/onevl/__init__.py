"""OneVL (arXiv 2604.18486): prefilled latent tokens, supervised by a language decoder and a future-frame decoder."""

from latentvla_jax.methods.onevl.method import OneVL

__all__ = ["OneVL"]
