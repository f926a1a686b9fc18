"""A loaded model, and the Host that owns what several models share."""
