"""Collections of images in PostgreSQL or Qdrant. See docs/databases.md."""
