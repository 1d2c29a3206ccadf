"""Data, tensor and expert parallelism, applied from outside the model. Start at `parallelize.py`."""
