"""Saving and loading the live tensors of a training job."""
