"""Converts between Hugging Face model directories and parameter trees."""
