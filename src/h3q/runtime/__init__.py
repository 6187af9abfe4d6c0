"""Where weights wait and how they move: memory limits, offloading, and ranks that share a run."""
