# Matches a text's noun phrases with regions: see docs/phrases.md.
_target_: tern.rerank.phrases.PhraseReranker
weight: 1.0  # of the phrases' mean cosine beside the model's score
