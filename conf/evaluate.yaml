defaults:
  - rerank: null  # conf/rerank is a group to Hydra. The key `rerank` below keeps only the name that is chosen
  - _self_
  - command

# One of checkpoint, embeddings, scores and index. A list, [A,B], is an ensemble: the mean of their scores.
checkpoint: null  # a run or its last.ckpt; or siglip2, or any CLIP or SigLIP model
trust_code: false  # let the run import the classes outside tern that it names
pretrained: true  # also evaluate the model that the run started as, if there is one
embeddings: null  # any model's vectors, as .npz or .parquet
pooling: null  # for their words and regions: MrSw, MwSr, Symm or MrAVGw. cls: the single vectors alone, also of a checkpoint
scores: null  # any model's [captions, images] matrix, or its transpose, as .npy
scores_rows: null  # for a square one: captions or images
index: null  # what this index answers, in place of a model and data; or a database's URL
collection: null  # in that database. Then checkpoint says where its model lies, and data.path gives captions
dimensions: null  # score by only the first so many of each vector
data:
  path: null  # a caption file, a data set's folder or a store
  images: null  # the photos' folder, where data.path does not lead to it
  encoding: null  # the code page of text that is not Unicode, such as cp1250
  image_field: null  # for a caption file: a field's name, or a path into a record
  caption_field: null
  split_field: null
  negative_field: null
  catalogue: null  # for a table of pairs that names its images by id: the table of those images
  id_field: null  # the catalogue's field with the ids
  fields: null  # the kinds of other columns, where they are in doubt: {price:number,notes:skip}
  group_field: null  # images with the same value are right for each other's texts; by default the store's or the run's
  weight_field: null  # a pair with 0 in this field is wrong; likewise
out: ???  # the folder for metrics.json, report.html and queries.csv

split: test  # train, val, test or all
# full: every right answer counts; paired: as in papers; COCO's 1k or 5k; i2i: by a query image;
# contrast: a photo's right caption against a wrong one, as in SugarCrepe
protocol: full
folds: null  # with protocol=full or paired, the mean over this many folds
by: null  # also give the figures for each value of this field; under contrast, the field with the items' kinds
save_scores: false  # also write scores.npy

relevance: [rouge_l, spice]  # nDCG by these; [] for none
gain: exponential  # or linear
rouge_variant: paper  # or rouge-score
rouge_l_file: null  # read the relevance from here instead of computing it
spice_file: null  # likewise, or from the official program's -detailed JSON
spacy_model: null  # a package or folder in place of en_core_web_sm

judgements: null  # a table of query, image and grade, or TREC qrels; a query is a text, or for i2i an image
queries: null  # where the judgements name texts by id: a file with an id and its text on each line
ratings: null  # for i2i: a table of two images and their rated likeness
depth: 25  # for judgements, an index and i2i: the k of nDCG@k

rerank: ${hydra:runtime.choices.rerank}  # phrases, graph, or another of conf/rerank: also report the figures after reranking
graph:  # the reranker's settings; null leaves one as its file in conf/rerank has it
  alpha: null
  beta: null
  without: null
  weight: null  # of the reranker beside the model's score; except for phrases, chosen on the val split if there is one

trainer:
  accelerator: auto
  devices: auto
  num_nodes: 1
