"""Oracles, file builders and sample media that several test folders share."""
