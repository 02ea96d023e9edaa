defaults:
  - _self_
  - command

# One of checkpoint, embeddings and scores. A list, [A,B], is an ensemble: the mean of their scores.
checkpoint: null  # a run or its last.ckpt; or siglip2, or any CLIP or SigLIP model
trust_code: false  # let the run import the classes outside tern that it names
pretrained: true  # also evaluate the model that the run started as, if there is one
embeddings: null  # any model's vectors, as .npz or .parquet
pooling: null  # for their words and regions: MrSw, MwSr, Symm or MrAVGw; cls for the single vectors
scores: null  # any model's [captions, images] matrix, or its transpose, as .npy
scores_rows: null  # for a square one: captions or images
data:
  path: ???  # a store; with embeddings or scores, any caption file or data set will do
  images: null  # the photos for the report's thumbnails, where data.path does not lead to them
  image_field: null  # for a caption file: a field's name, or a path into a record
  caption_field: null
  split_field: null
out: ???  # the folder for metrics.json, report.html and queries.csv

split: test  # train, val, test or all
protocol: full  # full, COCO's 1k or 5k, or i2i: images ranked by a query image
folds: null  # with protocol=full, the mean over this many folds
save_scores: false  # also write scores.npy

relevance: [rouge_l, spice]  # nDCG by these; [] for none
gain: exponential  # or linear
rouge_variant: paper  # or rouge-score
rouge_l_file: null  # read the relevance from here instead of computing it
spice_file: null  # likewise, or from the official program's -detailed JSON
spacy_model: null  # a package or folder in place of en_core_web_sm

judgements: null  # for i2i: a table of query, image and a grade from 0 to 3
ratings: null  # for i2i: a table of two images and their rated likeness
depth: 25  # for i2i: the k of nDCG@k

rerank: null  # graph: also report the figures after reranking by Attribute-Graphs
graph:
  alpha: 0.4  # the share of the objects in the graph score
  beta: 0.4  # that of the scene; the edges have the rest
  without: []  # ablations: global_node, object_nodes, edges, weights
  weight: null  # of the graph beside the model's score; chosen on the val split where there is one

trainer:
  accelerator: auto
  devices: auto
  num_nodes: 1
