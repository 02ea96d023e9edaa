"""Attribute-Graph (Prabhu and Babu, ICCV 2015): building, matching and reranking."""
