"""Pixels to regions and boxes."""
