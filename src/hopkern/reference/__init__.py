"""Private: each operator in plain PyTorch."""
