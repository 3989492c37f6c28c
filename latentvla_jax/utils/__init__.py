"""Errors, files, caches and processes. This package imports no other package of the project."""
