"""SPICE (Anderson et al., ECCV 2016) without Java: captions → tuples → merged graphs → F-scores."""
