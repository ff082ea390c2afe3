"""Inference with a cache: a layer, and the whole loop of generation."""
