"""Lazy changes to a checkpoint. None of them touches tensor data."""
