"""Megatron checkpoints."""
