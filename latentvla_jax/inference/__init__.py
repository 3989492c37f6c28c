"""Inference: `Planner`, speculative decoding, and batch inference over a test file."""
