"""File containers, and tensors that stay in their files until they are read."""
