"""Data parallelism within one torch.distributed world: sharded optimizer state, with `dense`, `onebit` or `vote`."""
