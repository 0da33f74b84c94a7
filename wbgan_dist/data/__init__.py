"""Read WebDataset shards and load training batches from them."""
