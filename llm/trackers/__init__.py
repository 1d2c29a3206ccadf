"""Experiment trackers: where metrics go besides metrics.jsonl."""
