"""Transport distances between batches of images, and the solvers for their plans."""
