"""From raw files to shards of token ids."""
