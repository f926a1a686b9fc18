"""Ops with their NumPy meaning, the step record and the program contract."""
