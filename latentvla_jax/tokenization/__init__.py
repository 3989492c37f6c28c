"""Prompts, trajectories and frames as text and tokens. This package does not import JAX."""
