"""Speed measurements, beside a peer and the machine's limits."""
