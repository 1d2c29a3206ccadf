"""`dalsegno doctor`: check that this machine is fit for a run, before the run starts."""
