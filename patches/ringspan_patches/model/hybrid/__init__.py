"""Layers that mix tokens outside attention, such as recurrences and convolutions."""
