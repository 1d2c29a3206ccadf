"""Training data: tokenizers, the preparation of raw files into MDS shards, and the loaders that read the shards.

A *row* is one stored sample of a shard. A *sequence* is what the model sees: a row, or a part of a longer row.
"""
