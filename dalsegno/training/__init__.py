"""Assembling a run and driving it: set-up, resuming, Composer's Trainer, stopping and rolling back."""
