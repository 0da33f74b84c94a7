"""Convert directories, archives and arrays of images to shards."""
