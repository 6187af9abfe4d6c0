"""``h3q validate``: everything that can be found wrong with a checkpoint, with or without its source."""
