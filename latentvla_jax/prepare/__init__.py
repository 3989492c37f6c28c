"""Converts datasets to training records and test files."""
