"""Other libraries' signatures on hopkern's operators, a module for each library."""
