"""Trains a miniature H3 on scenes that a script draws. Only the evaluation imports h3q."""
