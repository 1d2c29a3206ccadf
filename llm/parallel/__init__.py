"""Spreading one model over ranks, from outside it."""
