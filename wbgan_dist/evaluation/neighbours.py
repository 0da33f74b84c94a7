"""Find each sample's nearest training images, and classify it as a copy or not.

A sample is "close" if it passes the ratio test (Lowe, 2004): its nearest training image is much nearer than
the second nearest. A blurry sample is equidistant from many images, so it fails. A close sample is a copy if
its distance is also below typical nearest-neighbour distances within the training set, which may contain
several photos of one scene. "Probes" are training images used as queries, to calibrate both thresholds.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from wbgan_dist.data.dataset import ImageSet
from wbgan_dist.distributed.context import DistributedContext, gather_rows_to_rank_zero
from wbgan_dist.evaluation.extractors import Extractor
from wbgan_dist.evaluation.features import ImageSource, make_image_source, select_evenly_spaced
from wbgan_dist.system.console import track_progress
from wbgan_dist.system.errors import UserError
from wbgan_dist.system.pixels import convert_to_rgb

CHUNK_SIZE = 256  # images per rank and iteration
PROBE_COUNT = 500
THUMBNAIL_SIZE = 16  # small enough to be robust to recompression
THUMBNAIL_DIM = 3 * THUMBNAIL_SIZE**2
# The two spaces in which distances are measured, as columns of an image's descriptor.
SPACES = {"pixels": slice(THUMBNAIL_DIM), "features": slice(THUMBNAIL_DIM, None)}
DUPLICATE_FRACTION = 0.16  # of the 2% quantile of pairwise distances between training thumbnails
MIN_RATIO, MAX_RATIO = 0.05, 0.5  # bounds on the ratio test's threshold
FALSE_POSITIVE_BITS = 9  # an unrelated real image passes the ratio test with probability 2⁻⁹
COPY_DISTANCE_QUANTILE = 0.01  # of the probes' nearest-neighbour distances


@dataclass
class Matches:
    neighbours: Tensor  # [sample, space, 2]: indices of the nearest image and the next non-duplicate
    copy_score: Tensor  # [sample], above 1 for a copy
    close_fraction: float  # the fraction of samples that pass the ratio test
    real_close_fraction: float  # the same for the probes


def find_matches(
    image_source: ImageSource,
    count: int,
    real: ImageSet,
    extractor: Extractor,
    context: DistributedContext,
    batch_size: int,
) -> Matches | None:
    """All ranks extract features. Rank 0 searches chunk by chunk, and the other ranks return None."""

    def iterate_chunks(source: ImageSource, count: int, title: str, mirrored: bool) -> Iterator[Tensor]:
        def compute_batch_descriptors(indices: range) -> Tensor:
            images = source(indices).to(context.device)
            orientations = [images, images.flip(3)] if mirrored else [images]
            return torch.cat([_compute_descriptors(oriented, extractor) for oriented in orientations], dim=1)

        empty = torch.empty(0, (1 + mirrored) * (THUMBNAIL_DIM + extractor.feature_dim)).to(context.device)
        for start in track_progress(range(0, count, CHUNK_SIZE * context.world_size), f"{count:,} {title}"):
            indices = range(count)[start + CHUNK_SIZE * context.rank :][:CHUNK_SIZE]
            with context.propagate_errors():
                offsets = range(0, len(indices), batch_size)
                rows = [
                    compute_batch_descriptors(indices[offset : offset + batch_size]) for offset in offsets
                ]
            gathered = gather_rows_to_rank_zero(context, torch.cat([empty, *rows]))
            yield from gathered.split(CHUNK_SIZE) if context.is_main else ()

    probe_count = min(PROBE_COUNT, len(real))
    queries = list(iterate_chunks(image_source, count, "samples", True))
    queries += iterate_chunks(make_image_source(real, probe_count), probe_count, "probes", True)
    probes = select_evenly_spaced(real, probe_count, range(probe_count)).tolist()
    probe_indices = torch.tensor([-1] * count + probes, device=context.device)
    search = NeighbourSearch(torch.cat(queries).unflatten(1, (2, -1)), probe_indices) if queries else None
    queries.clear()
    for chunk in iterate_chunks(make_image_source(real), len(real), "training images", False):
        assert search
        search.add(chunk)
    with context.propagate_errors():
        matches = search.compute_matches() if search else None
    return matches


def _compute_descriptors(images: Tensor, extractor: Extractor) -> Tensor:
    """Return one descriptor per image: its flattened thumbnail, then its features."""
    thumbnails = F.adaptive_avg_pool2d(convert_to_rgb(images) / 255 - 0.5, THUMBNAIL_SIZE)
    features, _ = extractor(images)
    if not features.isfinite().all():
        raise UserError(f"{extractor.name} returned NaN or infinite features. Check its weights.")
    return torch.cat([thumbnails.flatten(1), features], dim=1)


def _compute_distances(queries: Tensor, others: Tensor) -> Tensor:
    """Distances [n, m] from [n, 2, d] to [m, d], minimized over each query and its mirror image."""
    return torch.cdist(queries.flatten(0, 1), others).unflatten(0, (-1, 2)).amin(dim=1)


class NeighbourSearch:
    """`queries` is [query, original or mirrored, d]. `probe_indices` has training indices, −1 for samples."""

    def __init__(self, queries: Tensor, probe_indices: Tensor) -> None:
        self.queries, self.probe_indices, self.image_count = queries, probe_indices, 0
        self.squared_norms = torch.stack([queries[..., part].norm(dim=2) for part in SPACES.values()]) ** 2
        pairwise = F.pdist(queries[probe_indices >= 0, 0, SPACES["pixels"]])
        scale = pairwise[pairwise > 0].quantile(0.02).item() if pairwise.any() else torch.inf
        self.duplicate_distance = DUPLICATE_FRACTION * scale
        self.distances = queries.new_full((len(SPACES), len(queries), 2), torch.inf)
        self.neighbours = torch.zeros_like(self.distances, dtype=torch.long)
        self.thumbnails = queries.new_zeros(len(SPACES), len(queries), THUMBNAIL_DIM)  # of each nearest image

    def add(self, chunk: Tensor) -> None:
        """Update the neighbours with the descriptors of the next training images."""
        indices = torch.arange(self.image_count, self.image_count + len(chunk), device=chunk.device)
        self.image_count += len(chunk)
        for space, columns in enumerate(SPACES.values()):
            queries, keys = self.queries.flatten(0, 1)[:, columns], chunk[:, columns]
            squares = torch.addmm(keys.square().sum(1), queries, keys.T, alpha=-2)  # cdist would copy queries
            min_squares = (squares.amin(dim=1).view(-1, 2) + self.squared_norms[space]).amin(dim=1)
            # Update only the query rows that the chunk improves, which are few after the first chunks.
            for rows in (min_squares < self.distances[space, :, 1] ** 2).nonzero()[:, 0].split(CHUNK_SIZE):
                distances = _compute_distances(self.queries[rows, :, columns], keys)
                distances[self.probe_indices[rows, None] == indices] = torch.inf
                self._merge_candidates(space, rows, distances, indices, chunk[:, SPACES["pixels"]])

    def _merge_candidates(
        self, space: int, rows: Tensor, distances: Tensor, indices: Tensor, thumbnails: Tensor
    ) -> None:
        """Reselect the two neighbours of the queries at `rows`, given `distances` to the images `indices`."""
        candidates = torch.cat([self.neighbours[space, rows], indices.expand_as(distances)], dim=1)
        distances = torch.cat([self.distances[space, rows], distances], dim=1)
        first = distances.min(dim=1, keepdim=True)

        # The second neighbour must not be a duplicate of the first, in either orientation.
        previous = self.thumbnails[space, rows]
        nearest = torch.where(first.indices < 2, previous, thumbnails[(first.indices[:, 0] - 2).clamp(min=0)])
        oriented = torch.stack([nearest, nearest.unflatten(1, (-1, THUMBNAIL_SIZE)).flip(2).flatten(1)], 1)
        previous_distances = (oriented - previous[:, None]).norm(dim=2).amin(dim=1)
        distances[:, 0][previous_distances < self.duplicate_distance] = torch.inf
        distances[:, 2:][_compute_distances(oriented, thumbnails) < self.duplicate_distance] = torch.inf
        second = distances.scatter(1, first.indices, torch.inf).min(dim=1, keepdim=True)

        self.distances[space, rows] = torch.cat([first.values, second.values], dim=1)
        self.neighbours[space, rows] = candidates.gather(1, torch.cat([first.indices, second.indices], dim=1))
        self.thumbnails[space, rows] = nearest

    def compute_matches(self) -> Matches:
        is_probe = self.probe_indices >= 0
        if not self.distances[:, ~is_probe].isfinite().all():
            raise UserError("--real must contain at least two distinct images, but all are duplicates.")
        nearest, second_nearest = self.distances.cpu().permute(2, 1, 0)  # [query, space]
        ratios, is_probe = (nearest / second_nearest).nan_to_num(1), is_probe.cpu()
        max_ratio, max_distance = torch.full((len(SPACES),), MAX_RATIO), torch.full((len(SPACES),), torch.inf)
        if (is_unique := is_probe & (nearest[:, 0] >= self.duplicate_distance)).any():
            # In d dimensions ratioᵈ is uniform (Facco et al., 2017), so the median determines any quantile.
            median_ratio = ratios[is_unique].median(dim=0).values
            max_ratio = (median_ratio**FALSE_POSITIVE_BITS).clamp(MIN_RATIO, MAX_RATIO)
            max_distance = nearest[is_unique].quantile(COPY_DISTANCE_QUANTILE, dim=0)
        is_close = (ratios < max_ratio).any(dim=1).double()
        copy_score = torch.minimum(max_ratio / ratios, max_distance / nearest).nan_to_num(0).amax(dim=1)
        return Matches(
            neighbours=self.neighbours.cpu().transpose(0, 1)[~is_probe],
            copy_score=copy_score[~is_probe],
            close_fraction=is_close[~is_probe].mean().item(),
            real_close_fraction=is_close[is_probe].mean().item(),
        )
