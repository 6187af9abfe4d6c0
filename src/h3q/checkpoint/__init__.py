"""Reading, checking and writing checkpoint files. Headers are handled without importing PyTorch."""
