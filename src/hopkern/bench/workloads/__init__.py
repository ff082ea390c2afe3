"""A file per workload: its shapes, its rows, its providers and its float64 check."""
