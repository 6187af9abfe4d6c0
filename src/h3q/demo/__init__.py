"""``h3q demo``: the real code on a miniature model of random weights."""
