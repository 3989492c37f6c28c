"""Trains, scores and compares multiple configs over multiple seeds."""
