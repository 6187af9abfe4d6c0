"""Quantized formats: ``layout`` says what is stored, and one module for each format does its arithmetic."""
