"""Reference implementations and synthetic inputs, for tests and benchmarks."""
