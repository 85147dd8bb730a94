"""A job's state as one rank sees it. ``state`` opens it into entries, and ``tensors`` says where their elements lie."""
