"""Private: a folder for each operator, with its public functions beside its reference."""
