"""Lazy changes to a checkpoint. They describe new tensors, and a run computes them."""
