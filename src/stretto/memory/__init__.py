"""Who owns which page of the KV cache and which expert slot: indices and policy, never tensors."""
