"""`WebDataset`: tar shards in which the files that share a name make up one sample."""
