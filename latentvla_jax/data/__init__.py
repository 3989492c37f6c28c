"""Samples, their readers and their transforms. This is host code: no module here initializes a JAX backend."""
