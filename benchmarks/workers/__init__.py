"""The programs that the benchmarks time, each in a process of its own."""
