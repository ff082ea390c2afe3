"""Private: the operators' allocation, autograd and torch.library glue."""
