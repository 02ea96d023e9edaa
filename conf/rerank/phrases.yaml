# Matches a text's noun phrases with regions, and checks its numbers and relations: see docs/phrases.md.
_target_: tern.rerank.text.reranker.TextReranker
weight: null  # of the bonus beside the model's score; by default 0.8
