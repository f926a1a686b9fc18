"""Devices, placement and the memory plan: all that is decided before a model loads."""
