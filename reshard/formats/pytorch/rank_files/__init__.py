"""One torch.save file for each rank, with DTensors or ShardedTensors in it, as verl saves them."""
