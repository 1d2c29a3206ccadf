"""Dal Segno: pre-train language models on Composer and Streaming."""

__version__ = "0.1.0"
