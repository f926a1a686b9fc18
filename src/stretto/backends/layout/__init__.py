"""How weights, activations and the KV cache lie in memory. Every back end shares these."""
