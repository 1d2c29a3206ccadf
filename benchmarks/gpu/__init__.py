"""`python -m benchmarks.gpu`: tests, kill and resume, and training speed on one GPU of a host with no network."""
