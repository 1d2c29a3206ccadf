"""Token mixers: the layers through which tokens see one another.

The name `NAME` in `model.mixers` stands for the `LAYER_CLASS` of `NAME.py` in this folder. To add a mixer, write that
file with a subclass of `base.Mixer`, and add the name and any settings to `llm/config/model.py`.
"""
