"""Seeds and special functions that give the same numbers in every runtime."""
