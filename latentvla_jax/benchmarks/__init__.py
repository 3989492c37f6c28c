"""Performance benchmarks and their PyTorch baselines."""
