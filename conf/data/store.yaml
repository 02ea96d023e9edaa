path: ???  # a folder made by `tern prepare`, or several as [A,B]
batch_size: 40  # image-caption pairs a step, over all devices together
captions_per_image: 1  # above 1, an image is encoded once for so many of its captions
region_dropout: 0.0  # the share of each image's regions left out of a step
word_masking: 0.0  # the chance that a word is hidden in a step
crop: null  # a backbone that trains sees a random part of each photo, with at least this share of its area
similar_images: null  # fill batches with runs of so many similar images, which make harder negatives
val_share: 0.1  # held out where the data has no val split
workers: null  # processes that read batches ahead; by default 2 for each GPU, and none on a CPU
