"""`tern export --out DIR/`: photos to a folder of Parquet files, each of which is written by the rank that encoded it.

    listing ─▶ plan ─▶ encoding ─▶ draft ─▶ the folder

The source is first listed to disk, so that ids and the columns' types are settled before any photo is encoded. The plan
cuts the listing into parts, each named by a hash of what it will hold. So a part that exists is right, whichever
attempt wrote it, and on however many ranks. `job` runs these steps.
"""
