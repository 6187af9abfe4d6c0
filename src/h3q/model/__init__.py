"""The H3 transformer."""
