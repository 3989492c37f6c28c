"""The trainer, which all methods share."""
