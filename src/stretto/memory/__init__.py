"""Who owns which page: indices and policy, never tensors."""
