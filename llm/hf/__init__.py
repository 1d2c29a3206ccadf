"""Hugging Face models, read and written."""
