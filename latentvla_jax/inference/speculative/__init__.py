"""Proposers for speculative decoding. They change the number of decode steps, never the generated text."""
