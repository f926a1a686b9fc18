"""`stretto gate`: KV cache formats and speculation, held to floors of speed and ceilings of KL."""
