"""Private: fused layers over tensors. They know no other library's classes."""
