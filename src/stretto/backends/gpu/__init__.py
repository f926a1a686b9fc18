"""Host code that any GPU driver uses."""
