"""Search: a FAISS shortlist, then exact rescoring."""
