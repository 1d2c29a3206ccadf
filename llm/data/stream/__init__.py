"""From shards to batches: the order of the data, the shard cache and the loader."""
