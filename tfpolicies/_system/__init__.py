"""Files, signals, imports, and the private names of other projects."""
