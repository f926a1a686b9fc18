"""Turning float weights into blocks: the mix of formats, the search, and error feedback."""
