"""Feed-forward layers: dense, and mixture of experts."""
