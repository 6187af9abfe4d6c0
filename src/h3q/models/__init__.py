"""The networks' mathematics. Weights arrive as arguments; nothing here opens a file by name."""
