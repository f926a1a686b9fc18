"""The ops with their NumPy definitions, the input of a step, and the interface of a program."""
