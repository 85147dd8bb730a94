"""What PyTorch writes, read without torch and without running a pickle."""
