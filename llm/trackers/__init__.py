"""Experiment trackers, which receive the metrics in addition to metrics.jsonl."""
