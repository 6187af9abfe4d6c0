"""``h3q quantize``: converting a float checkpoint, pruning its AdaLN and merging LoRAs into it."""
