"""Evaluation and text generation: validation metrics, multiple-choice tasks, and a sampler for each objective."""
