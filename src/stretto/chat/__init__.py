"""Messages in, a request and a reply parser out: for the server, Python and the terminal."""
