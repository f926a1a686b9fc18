"""Measurements of speed and quality, beside a peer engine and the machine's own limits."""
