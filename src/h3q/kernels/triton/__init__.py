"""Triton kernels and their launchers, each named after the module that holds its twin. Imported on first use."""
