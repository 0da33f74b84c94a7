"""The training order, which depends only on the seed and the shards' index.

Each epoch shuffles the shards, groups them into windows, and shuffles the images within each window.
A `position` counts images in that order across epochs, and an `index` counts them in storage order.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from wbgan_dist.data.index import Shard

MAX_WINDOW_SHARDS = 8


@dataclass(frozen=True)
class Window:
    positions: range
    shards: list[int]
    indices: np.ndarray  # the storage index of the image at each position


class ClassBalancer:
    """Fills a window with equally many images of each class.

    The shards' index has only class counts, so the returned indices count each shard's images in label order.
    """

    def __init__(self, shards: Sequence[Shard]) -> None:
        # A group is the images of one class in one shard.
        groups = [
            (shard_index, label, count)
            for shard_index, shard in enumerate(shards)
            for label, count in sorted(shard.labels.items())
            if count
        ]
        self.shard_indices, labels, self.counts = np.array(groups).T
        self.starts = np.cumsum(self.counts) - self.counts
        classes, self.labels = np.unique(labels, return_inverse=True)  # without empty classes
        self.class_count = len(classes)

    def make_window(self, positions: range, shard_distances: np.ndarray, *key: int) -> Window:
        """Take each class from those of its shards that have the lowest value in `shard_distances`."""
        distances = shard_distances[self.shard_indices]
        min_distances = np.full(self.class_count, len(shard_distances))
        np.minimum.at(min_distances, self.labels, distances)
        is_used = distances == min_distances[self.labels]
        counts = self.counts[is_used]
        labels = np.repeat(self.labels[is_used], counts)
        indices = np.arange(len(labels)) + np.repeat(self.starts[is_used] - counts.cumsum() + counts, counts)
        shuffle = make_permutation(len(indices), *key, 1)
        indices = indices[shuffle[np.argsort(labels[shuffle], kind="stable")]]  # shuffled within each class

        # Draw i takes the next image of class i % class_count, and restarts when that class is exhausted.
        rounds, class_ranks = np.divmod(make_permutation(len(positions), *key, 2), self.class_count)
        classes, sizes = make_permutation(self.class_count, *key, 3)[class_ranks], np.bincount(labels)
        sampled_indices = indices[(sizes.cumsum() - sizes)[classes] + rounds % sizes[classes]]
        return Window(positions, np.unique(self.shard_indices[is_used]).tolist(), sampled_indices)


def make_permutation(count: int, *key: int) -> np.ndarray:
    """Sort random bits: NumPy keeps bit generator streams stable across versions, but not `shuffle`."""
    return np.argsort(np.random.PCG64([word % 2**64 for word in key]).random_raw(count), kind="stable")


def get_window(
    position: int, shard_offsets: np.ndarray, seed: int, balancer: ClassBalancer | None = None
) -> Window:
    """Return the window at `position`. `shard_offsets` holds each shard's first index, then the total."""
    sizes = np.diff(shard_offsets)
    epoch, offset = divmod(position, int(shard_offsets[-1]))
    shards = make_permutation(len(sizes), seed, epoch, 0)
    window_count = -(-len(shards) // MAX_WINDOW_SHARDS)
    shard_bounds = np.arange(window_count + 1) * len(shards) // window_count  # near-equal shard counts
    image_bounds = np.cumsum([0, *sizes[shards]])[shard_bounds]
    window_index = int(np.searchsorted(image_bounds, offset, side="right")) - 1
    window_shards = shards[shard_bounds[window_index] : shard_bounds[window_index + 1]].tolist()
    start, stop = (position - offset + int(bound) for bound in image_bounds[window_index : window_index + 2])
    key = seed, epoch, 1 + window_index
    if balancer:  # a class that the window lacks comes from the next shard of this epoch's order that has it
        distances = (np.argsort(shards) - shard_bounds[window_index]) % len(shards)
        distances[window_shards] = 0
        return balancer.make_window(range(start, stop), distances, *key)
    indices = np.concatenate([np.arange(*shard_offsets[shard : shard + 2]) for shard in window_shards])
    return Window(range(start, stop), window_shards, indices[make_permutation(len(indices), *key)])
