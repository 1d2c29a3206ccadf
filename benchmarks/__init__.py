"""Speed and fault benchmarks; run each as `python -m benchmarks.NAME`."""
