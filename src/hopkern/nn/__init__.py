"""Modules built on the operators."""
