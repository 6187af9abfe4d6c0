"""``h3q bench``: real-size random weights, timed beside whichever peers are installed."""
