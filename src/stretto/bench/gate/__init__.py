"""The ablation gate: cache formats and speculation, held to floors of speed and ceilings of KL."""
