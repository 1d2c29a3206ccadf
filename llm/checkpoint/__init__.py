"""The checkpoint format, and how a run stores and finds its checkpoints."""
