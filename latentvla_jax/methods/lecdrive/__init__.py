"""LECDrive (arXiv 2610.25734): expert tokens after each view, from which heads predict features, classes and depth."""

from latentvla_jax.methods.lecdrive.method import LECDrive

__all__ = ["LECDrive"]
