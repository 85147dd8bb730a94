"""Bytes: ranged reads, staged writes and the commit."""
