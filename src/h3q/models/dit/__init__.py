"""The H3 diffusion transformer."""
