"""Measuring quality: ``h3q compare`` for two clips, and ``h3q check`` for the kernels and shortcuts."""
