# @package model
# Heads on the two towers of a CLIP or SigLIP model: model.pretrained, or the one that prepared the store.
_target_: tern.models.heads.Heads
vector_heads: true  # a linear residual on each tower's single vector. No plain CLIP or SigLIP has a place for them
word_weight: 0.1  # TERAN only: of the words' best regions, beside the single vectors' cosine
hubness: 0.0  # an item's scores lose this fraction of its mean cosine with its nearest training queries; 0.5 is CSLS
neighbours: 16  # how many of them
remembered: 8192  # training captions, and images, among which they are found. With hubness, the run stores their vectors
unfrozen_layers: 0  # also train the last so many blocks of each backbone, or all
unfrozen_image_layers: null  # another number for the image backbone. If none of it trains, a store's features serve
lora_rank: null  # train those through adapters of this rank, and not whole
unfrozen_projections: false  # beside any adapters, train the final norms, pooling head and projections whole, at optim.lr
