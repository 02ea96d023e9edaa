"""The reranker for texts: it matches phrases with regions, and checks numbers and relations. See docs/phrases.md."""
