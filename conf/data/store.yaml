_target_: tern.training.sources.built_in.built_in_source
path: ???  # a caption file, a data set's folder, shards or a store; or several, as [A,B]
images: null  # the photos' folder, if it is not beside the captions
encoding: null  # the code page of text that is not Unicode, such as cp1250
image_field: null  # for a caption file: a field's name, or a path into a record
caption_field: null
split_field: null
negative_field: null  # the field with wrong captions for the photo
catalogue: null  # for a table of pairs that names its images by id: the table of those images
id_field: null  # the catalogue's field with the ids
fields: null  # the kinds of other columns, where they are in doubt: {price:number,notes:skip}
batch_size: 40  # image-caption pairs a step, over all devices together
captions_per_image: 1  # above 1, an image is encoded once for so many of its captions
region_dropout: 0.0  # the fraction of each image's regions left out of a step
word_masking: 0.0  # the chance that a word is hidden in a step
crop: null  # a backbone that trains sees a random part of each photo, with at least this fraction of its area
similar_images: null  # fill batches with groups of so many similar images, which make harder negatives
hard_captions: null  # make up to so many wrong captions from each training caption, as hard negatives for its photo
hard_captions_per_kind: null  # make at most so many of each kind, and train only on the captions that get one
shuffle_buffer: null  # for shards: the images that are shuffled together; by default 1 GB of photos, at most 10,000
group_field: null  # images with the same value in this field are right for each other's texts; by default the store's
weight_field: null  # each pair's clicks or grade, and 0 for a wrong one; likewise
positives: all  # all: no right pair is a negative; paired: as in the papers, all but a caption's own image are
val_share: 0.1  # held out where the data has no val split
test_share: 0.1  # held out where it has no splits at all
keep_together: true  # held-out images take along those with the same text, group or bytes
workers: null  # processes that read batches ahead; by default 2 for each GPU, and none on a CPU
