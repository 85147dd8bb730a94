"""PyTorch's distributed checkpoint."""
