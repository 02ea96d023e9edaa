# @package model
# The papers' towers, at the published sizes.
_target_: tern.models.reasoning.Reasoning
width: 1024  # of the space where images and texts meet
reasoning_layers: 4  # over regions, at the features' own width
final_layers: 2  # at the end of each tower
heads: 4
feedforward: 2048
dropout: 0.1
position: mlp  # mlp: two layers over each feature and its box; add: a linear map of the box is added
share_final: false  # both towers end in the same layers
use_whole_image: false  # I-CLS starts from the whole image's vector, where the extractor gives one
text_model: google-bert/bert-base-uncased  # any Hugging Face text encoder, by name or folder
text_layers: 6  # its first so many; null for all
freeze_text: false  # a frozen one reads each caption once, into the cache
max_tokens: 128  # longer captions are cut, and counted
distill: false  # TERAN also trains its single vector to rank as it does, which makes a better shortlist
drop_last_word: false  # as the authors' TERAN does; set by `tern import`
floor_regions: false  # likewise: under MwSr and Symm, no region's best cosine is below 0
