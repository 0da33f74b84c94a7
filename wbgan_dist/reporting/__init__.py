"""Reports and status tables, from what runs have recorded."""
