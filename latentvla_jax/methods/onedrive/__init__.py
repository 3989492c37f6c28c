"""OneDrive (arXiv 2604.17915): detection, lane and planning queries in the first layers of one causal decoder."""

from latentvla_jax.methods.onedrive.method import OneDrive

__all__ = ["OneDrive"]
