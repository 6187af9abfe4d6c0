"""``h3q compare``: how far one clip is from another."""
