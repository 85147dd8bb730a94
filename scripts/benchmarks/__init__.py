"""Benchmarks of reshard beside its peers. Run them with scripts/benchmark."""
