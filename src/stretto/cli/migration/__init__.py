"""Launch lines and profiles written for other servers, translated to the flags of `serve`."""
