"""Private: hopkern inside other libraries, a file or folder for each host."""
