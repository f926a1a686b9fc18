"""The HTTP server: wire dialects over one request type."""
