"""Back ends, each of which turns a graph into a program. `interface.py` says what one offers."""
