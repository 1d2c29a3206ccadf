"""Trained models: loading, evaluating and exporting them."""
