"""What torch.save writes: the archive, and the tensors and values in it. DCP's items are such archives too."""
