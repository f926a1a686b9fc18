"""Shards and replicas on Ray, which does their placement, transport and supervision."""
