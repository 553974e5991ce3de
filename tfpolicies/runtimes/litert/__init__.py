"""LiteRT: converting to it, and rewriting its files for microcontrollers and for int8."""
