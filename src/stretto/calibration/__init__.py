"""Quantising with a calibration text: running a model layer by layer, and watching its inputs."""
