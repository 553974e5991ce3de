"""The way of one call: its arguments, their layout, rows, masks and traced graphs."""
