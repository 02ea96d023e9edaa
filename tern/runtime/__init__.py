"""Devices, processes, progress, settings and the cache folder."""
