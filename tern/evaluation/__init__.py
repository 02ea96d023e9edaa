"""Ranks, nDCG, protocols and the report."""
