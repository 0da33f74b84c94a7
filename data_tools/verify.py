"""`wbgan verify`: read every shard to check its integrity."""

from functools import partial
from itertools import zip_longest
from pathlib import Path

from wbgan_dist.data import decoding, storage
from wbgan_dist.data.discovery import find_indexed_shards, list_tar_paths
from wbgan_dist.data.index import HOLDOUT_DIRECTORY, INDEX_FILE, Shard
from wbgan_dist.data.samples import read_samples, translate_image_errors
from wbgan_dist.data.workers import WorkerPool, count_cpu_cores
from wbgan_dist.system import urls
from wbgan_dist.system.console import log_info, track_progress
from wbgan_dist.system.errors import UserError


def verify_shards(path: str) -> None:
    """Raise one `UserError` that lists every invalid shard."""
    indexed = find_indexed_shards(path)
    paths = indexed.paths if indexed else list_tar_paths(path, every_split=True)
    tasks = list(zip_longest(paths, indexed.shards if indexed else []))
    with WorkerPool(min(count_cpu_cores(), len(tasks))) as workers:
        results = list(track_progress(workers.map(_verify_shard, tasks), "Verifying", len(tasks)))
    if errors := [result for result in results if isinstance(result, str)]:
        raise UserError("\n".join([f"{len(errors):,} of {len(tasks):,} shards are invalid.", *errors]))
    counts = f"{len(tasks):,}, with {sum(map(int, results)):,} images"
    outcome = "match their index" if indexed else "decode. Without an index, checksums cannot be verified"
    log_info(f"All shards of {urls.redact_url(path)} ({counts}) {outcome}.")
    if indexed and not urls.get_scheme(path) and Path(path, HOLDOUT_DIRECTORY, INDEX_FILE).exists():
        verify_shards(urls.join_path(path, HOLDOUT_DIRECTORY))


def _verify_shard(task: tuple[str, Shard | None]) -> int | str:
    """Return the image count, or an error message."""
    try:
        return storage.call_with_retries(partial(_count_images, *task))
    except UserError as error:
        return str(error)


def _count_images(path: str, shard: Shard | None) -> int:
    image_count = 0
    with shard.download(path) if shard else storage.Download(path) as download:
        for sample in read_samples(download):
            image_count += sample.image is not None
            if sample.image is not None and not shard:  # without a checksum, decoding is the only check
                with translate_image_errors(sample, path):
                    decoding.decode_square(sample.image, 8)
    if shard:
        shard.check_image_count(path, image_count)
    return image_count
