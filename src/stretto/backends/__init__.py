"""Back ends: each turns a graph into a program."""
