"""Assembling a run and driving it.

`loop.py` is the entry point. It calls `setup.py` once, and `startup.py` for each attempt: at launch, and again after
each rollback.
"""
