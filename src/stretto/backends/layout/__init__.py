"""How data lies in memory, for every back end: weights, activations, KV pages and buffers."""
