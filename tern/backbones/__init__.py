"""Pretrained image and text networks, and the caches of what they give while frozen."""
