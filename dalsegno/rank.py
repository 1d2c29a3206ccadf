"""Release 1's `train.py` imports `main` from here, and users keep copies of that script."""

from dalsegno.launch.rank import main

__all__ = ["main"]
