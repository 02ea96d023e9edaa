"""Makes wrong captions that differ from a right one in an attribute, an object or a relation. See docs/training.md."""
