"""Feed-forward layers: dense, and mixture of experts.

The name `NAME` in `model.feed_forward` stands for the `LAYER_CLASS` of `NAME.py` in this folder. To add one, write that
file with a subclass of `base.FeedForward`, and add the name and any settings to `llm/config/model.py`.
"""
