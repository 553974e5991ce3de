"""What an action may be: masks, bounds, and the leaves that depend on others."""
