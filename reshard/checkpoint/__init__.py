"""What every format opens as: named lazy tensors made of pieces, and object entries."""
