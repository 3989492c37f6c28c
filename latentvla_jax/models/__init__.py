"""Flax modules and array functions, without I/O. Parameters have Hugging Face's names and layouts."""
