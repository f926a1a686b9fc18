"""Other programs' flags, launch files, rule files and profiles."""
