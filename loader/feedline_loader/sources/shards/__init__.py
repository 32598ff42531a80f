"""What the formats share that store many samples in a file: TFRecord, tar, zip and Parquet.

A format describes its files with a `format.ShardFormat`, finds them with a `find.ShardList`, scans
them once into an `index.ShardIndex`, and reads them through `files.ShardFiles`. A subclass of
`source.ShardSource` gets its digests, damage reports and checks for changes from those.
"""
