"""Data beyond memory: it is held as a weighted table in the user's container, and thinned whenever that fills."""
