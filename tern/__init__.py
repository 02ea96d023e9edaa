"""Train, evaluate and search with image-text retrieval models."""

__version__ = "0.1.0"
