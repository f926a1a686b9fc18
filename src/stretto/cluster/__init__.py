"""Shards and replicas on a Ray cluster. Ray places their processes, and carries their messages."""
