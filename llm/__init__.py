"""The library: models, objectives, optimizers, data, parallelism and checkpoints."""
