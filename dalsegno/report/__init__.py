"""One self-contained page that shows a run, or compares several. It needs no torch."""
