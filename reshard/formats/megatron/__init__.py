"""Megatron's checkpoints: ``torch_dist``, the removed ``zarr`` backend, and the legacy file for each rank."""
