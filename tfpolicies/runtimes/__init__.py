"""SavedModel and LiteRT: writing them, and running them in this process."""
