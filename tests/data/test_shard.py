"""`wbgan shard` and `wbgan verify`."""

import gzip
import io
import json
import os
import shutil
import subprocess
import tarfile
import time
import zipfile

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import webdataset
from commands import make_command, read_image, run_wbgan
from PIL import Image
from streams import make_flat_png, read_classes_by_image_id, read_directory, write_files

from wbgan_dist.data.dataset import open_dataset
from wbgan_dist.data_tools.images import open_images
from wbgan_dist.data_tools.shard import write_shards
from wbgan_dist.data_tools.tar_writer import write_tar
from wbgan_dist.data_tools.verify import verify_shards
from wbgan_dist.system.errors import UserError


@pytest.fixture
def source(tmp_path):
    return write_files(tmp_path / "source", {f"{'ab'[n // 20]}/{n:02}.png": n for n in range(40)})


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out #1?"


@pytest.mark.parametrize("archive_format", [None, "zip", "tar", "gztar"])
def test_unusual_names_are_read_and_other_files_are_counted(
    tmp_path, output_directory, archive_format, capsys
):
    names = ["a.1.png", "a.2.png", "a b#?.PNG", "深い/猫.png", "wrong.jpg", "no extension", "x/y/z.dat"]
    other_files = {".DS_Store": b"x", "__MACOSX/._a.1.png": b"x", "notes.txt": b"x"}
    path = write_files(tmp_path / "source", dict(zip(names, range(7), strict=True)) | other_files)
    if archive_format:
        path = tmp_path / shutil.make_archive(tmp_path / "packed", archive_format, path)
    write_shards(path, output_directory, 16)
    assert sorted(read_classes_by_image_id(output_directory)) == list(range(7))
    summary = capsys.readouterr().err
    assert "hidden files and directories: 2" in summary
    assert "non-image files: 1" in summary
    assert "Enlarged: 7" in summary
    assert read_image(output_directory / "contact-sheet.png").size == (48, 48)


def test_links_are_followed_in_directories_and_tars(tmp_path, output_directory):
    source = write_files(tmp_path / "source", {"a.png": 1})
    os.link(source / "a.png", source / "b.png")
    (source / "c.png").symlink_to("a.png")
    (source / "loop").symlink_to(source)
    with tarfile.open(tmp_path / "linked.tar", "w") as tar:
        tar.add(source, ".")
    assert write_shards(source, output_directory, 8).images == 3
    assert write_shards(tmp_path / "linked.tar", output_directory, 8, overwrite=True).images == 3


@pytest.mark.parametrize("encoding", ["png", "jpeg", "npy"])
def test_webdataset_library_reads_shards(source, tmp_path, encoding):
    write_shards(source, tmp_path / "out", 8, labels="folders", shard_size=16, encoding=encoding)
    dataset = webdataset.WebDataset(str(tmp_path / "out/shard-{000000..000002}.tar"), shardshuffle=False)
    samples = dataset.decode("rgb8").to_tuple("png;jpg;npy", "cls", "json")
    actual = sorted((metadata["name"], image.mean(), label) for image, label, metadata in samples)
    assert actual == [(f"{'ab'[n // 20]}/{n:02}.png", n, n // 20) for n in range(40)]
    assert read_classes_by_image_id(tmp_path / "out") == {n: "ab"[n // 20] for n in range(40)}


@pytest.mark.parametrize("sizes", [[], [0, 1, 511, 512, 513], [8704], [8705], [3_000_000]])
def test_tar_has_the_same_bytes_as_tarfile(sizes, tmp_path):
    with (
        tarfile.open(tmp_path / "expected.tar", "w", format=tarfile.USTAR_FORMAT) as expected,
        write_tar(tmp_path / "actual.tar") as add_member,
    ):
        for size in sizes:
            header, data = tarfile.TarInfo(f"000000-{size:06d}.png"), os.urandom(size)
            header.size = size
            expected.addfile(header, io.BytesIO(data))
            add_member(header.name, data)
    assert (tmp_path / "actual.tar").read_bytes() == (tmp_path / "expected.tar").read_bytes()


def test_compressed_shards_are_reproducible_and_hold_the_same_tars(source, tmp_path):
    options = {"labels": "folders", "shard_size": 16, "overwrite": True}
    write_shards(source, plain := tmp_path / "plain", 8, **options)
    for name in "first", "second":
        write_shards(source, compressed := tmp_path / name, 8, compress=True, **options)
    assert read_directory(tmp_path / "first") == read_directory(compressed)
    for path in plain.glob("*.tar"):
        data = (compressed / f"{path.name}.gz").read_bytes()
        assert gzip.decompress(data) == path.read_bytes() and len(data) < path.stat().st_size / 4
        assert data[4:8] == bytes(4)  # the modification time
    verify_shards(str(compressed))
    assert read_classes_by_image_id(compressed) == read_classes_by_image_id(plain)
    dataset = webdataset.WebDataset(str(compressed / "shard-{000000..000002}.tar.gz"), shardshuffle=False)
    assert len(list(dataset.to_tuple("png", "cls", "json"))) == 40
    write_shards(source, compressed, 8, **options)
    assert read_directory(compressed) == read_directory(plain)


def test_shards_are_shuffled_and_independent_of_worker_count(source, tmp_path):
    for workers in (1, 3):
        write_shards(source, tmp_path / str(workers), 8, labels="folders", shard_size=20, workers=workers)
    assert read_directory(tmp_path / "1") == read_directory(tmp_path / "3")
    assert 5 <= open_dataset(str(tmp_path / "1"), 8).read(np.arange(20))[1].sum() <= 15


def test_celeba_partition_works_for_original_and_kaggle_layouts(tmp_path, output_directory):
    faces = {f"img_align_celeba/{n:06}.jpg": make_flat_png(n, (178, 218)) for n in range(1, 7)}
    archive = shutil.make_archive(
        tmp_path / "img_align_celeba", "zip", write_files(tmp_path / "unpacked", faces)
    )
    partition = tmp_path / "list_eval_partition.txt"
    partition.write_bytes(b"".join(b"%06d.jpg %d\r\n" % (n, n % 3) for n in range(1, 7)))
    run_wbgan("shard", archive, output_directory, "--size", 64, "--crop", "celeba", "--partition", partition)
    assert sorted(read_classes_by_image_id(output_directory)) == [3, 6]
    assert json.loads((output_directory / "index.json").read_text())["preprocessing"]["jpeg_draft"] is None

    kaggle = write_files(tmp_path / "kaggle/img_align_celeba", faces).parent
    partition = kaggle / "list_eval_partition.csv"
    partition.write_text("image_id,partition\n" + "".join(f"{n:06}.jpg,{n % 3}\n" for n in range(1, 7)))
    write_shards(
        kaggle, output_directory, 64, crop="celeba", partition=partition, split="VAL", overwrite=True
    )
    assert sorted(read_classes_by_image_id(output_directory)) == [1, 4]


def test_celebamask_hq_gives_only_faces(tmp_path, output_directory):
    files = {"CelebA-HQ-img/0.jpg": 1, "CelebAMask-HQ-mask-anno/0/00000_hair.png": 2, "sample.png": 3}
    write_shards(write_files(tmp_path / "source/CelebAMask-HQ", files).parent, output_directory, 8)
    assert read_classes_by_image_id(output_directory) == {1: None}


def test_extracted_archive_and_nested_shards_are_not_read_twice(source, output_directory):
    shutil.make_archive(source / "a", "zip", source / "a")
    assert write_shards(source, source / "shards", 8).images == 40
    assert write_shards(source, output_directory, 8).images == 40
    assert write_shards(source / "shards", output_directory, 4, overwrite=True).images == 40


def test_parquet_keeps_splits_and_class_indices(tmp_path, output_directory):
    features = {"info": {"features": {"label": {"names": ["dog", "cat"], "_type": "ClassLabel"}}}}
    (data := tmp_path / "source/data").mkdir(parents=True)
    for split, image_ids in {"train": [1, 2, 3], "test": [4]}.items():
        rows = [
            {"image": {"bytes": make_flat_png(n), "path": None if n % 2 else "x.png"}, "label": n % 2}
            for n in image_ids
        ]
        table = pa.Table.from_pylist(rows, metadata={"huggingface": json.dumps(features)})
        pq.write_table(table, data / f"{split}-00000-of-00001.parquet")
    assert write_shards(data.parent, output_directory, 8, labels="label", split="train").classes == [
        "dog",
        "cat",
    ]
    assert read_classes_by_image_id(output_directory) == {1: "cat", 2: "dog", 3: "cat"}
    with pytest.raises(UserError, match="Did you mean label"):
        write_shards(data.parent, output_directory, 8, labels="lable", overwrite=True)


def test_parquet_files_with_different_classes_keep_their_labels(tmp_path, output_directory):
    (source := tmp_path / "source").mkdir()
    for first_id, names in ((1, ["dog", "cat"]), (3, ["car", "bus"])):
        rows = [{"image": make_flat_png(first_id + label), "label": label} for label in (0, 1)]
        metadata = json.dumps({"info": {"features": {"label": {"names": names}}}})
        pq.write_table(
            pa.Table.from_pylist(rows, metadata={"huggingface": metadata}), source / f"{first_id}.parquet"
        )
    assert write_shards(source, output_directory, 8).classes == ["bus", "car", "cat", "dog"]
    assert read_classes_by_image_id(output_directory) == {1: "dog", 2: "cat", 3: "car", 4: "bus"}


def test_labels_come_from_directories_below_splits_or_from_file(tmp_path, output_directory):
    files = {"afhq/train/cat/2020/a.png": 1, "afhq/train/dog/b.png": 2, "afhq/val/dog/c.png": 3}
    source = write_files(tmp_path / "source", files)
    assert write_shards(source, output_directory, 8, labels="folders", split="validation").classes == [
        "cat",
        "dog",
    ]
    assert read_classes_by_image_id(output_directory) == {3: "dog"}
    table = write_files(tmp_path, {"labels.csv": b"a.png;10\nb.png;9\nc.png;10\n"}) / "labels.csv"
    assert write_shards(source, output_directory, 8, labels=str(table), overwrite=True).classes == ["9", "10"]
    assert read_classes_by_image_id(output_directory) == {1: "10", 2: "9", 3: "10"}
    with pytest.raises(UserError, match=r"stray\.png has no label"):
        write_shards(
            write_files(source, {"afhq/stray.png": 4}), output_directory, 8, labels="folders", overwrite=True
        )


@pytest.mark.parametrize("prefix", ["", "cifar/train/"])
def test_class_named_train_is_not_a_split(tmp_path, output_directory, prefix):
    source = write_files(tmp_path / "source", {f"{prefix}tiger/a.png": 1, f"{prefix}train/b.png": 2})
    write_shards(source, output_directory, 8, labels="folders")
    assert read_classes_by_image_id(output_directory) == {1: "tiger", 2: "train"}


def test_invalid_image_raises_unless_skip_bad(source, output_directory, capsys):
    write_files(source, {"a/cut.png": make_flat_png(0)[:45], "b/empty.jpg": b""})
    with pytest.raises(UserError, match=r"Cannot use (a/cut\.png|b/empty\.jpg).*--skip-bad"):
        write_shards(source, output_directory, 8, shard_size=1)
    with pytest.raises(UserError, match="unfinished"):
        open_dataset(str(output_directory), 8)
    write_shards(source, output_directory, 8, shard_size=1, skip_bad=True)
    assert sorted(read_classes_by_image_id(output_directory)) == list(range(40))
    for report in (capsys.readouterr().err, (output_directory / "skipped.txt").read_text()):
        assert "a/cut.png" in report
        assert "b/empty.jpg" in report


def test_corrupt_archive_is_rejected(source, tmp_path, output_directory):
    tar = tmp_path / shutil.make_archive(tmp_path / "cut", "tar", source)
    with tarfile.open(tar) as original_tar:
        os.truncate(tar, original_tar.getmembers()[20].offset)
    with pytest.raises(UserError, match="truncated"):
        write_shards(tar, output_directory, 8)
    with zipfile.ZipFile(archive := tmp_path / "altered.zip", "w") as zip_file:
        zip_file.writestr("a.png", make_flat_png(1))
    archive.write_bytes(archive.read_bytes().replace(b"IEND", b"iend"))
    with pytest.raises(UserError, match=r"a\.png.*CRC"):
        write_shards(archive, output_directory, 8)


def test_overwrite_requires_flag_and_keeps_old_shards_on_failure(source, output_directory):
    write_shards(source, output_directory, 8, shard_size=10)
    with pytest.raises(UserError, match="--overwrite"):
        write_shards(source, output_directory, 4)
    with pytest.raises(UserError, match="other files"):
        write_shards(source / "a", source / "b", 4, overwrite=True)
    with pytest.raises(UserError, match=r"bad\.png"):
        write_shards(write_files(source, {"bad.png": b""}), output_directory, 4, shard_size=5, overwrite=True)
    verify_shards(str(output_directory))
    write_shards(source, output_directory, 4, overwrite=True, skip_bad=True)
    assert [path.name for path in output_directory.glob("*.tar")] == ["shard-000000.tar"]


def test_resume_rereads_changed_images(source, output_directory):
    def write_images(first_id):  # equal file sizes keep the shuffled order unchanged
        for n in range(40):
            Image.new("L", (8, 8), first_id + n).save(source / f"{'ab'[n // 20]}/{n:02}.png", "BMP")

    write_images(0)
    os.truncate(write_files(source, {"z.png": b""}) / "z.png", (source / "a/00.png").stat().st_size)
    with pytest.raises(UserError):
        write_shards(source, output_directory, 8, shard_size=1)
    assert list(output_directory.glob(".unfinished/*.json"))
    write_images(100)
    Image.new("L", (8, 8), 140).save(source / "z.png", "BMP")
    write_shards(source, output_directory, 8, shard_size=1)
    assert sorted(read_classes_by_image_id(output_directory)) == list(range(100, 141))


def test_killed_command_leaves_no_workers_and_resumes_identically(tmp_path, output_directory):
    source = write_files(tmp_path / "source", {f"{n}.png": n % 256 for n in range(600)})
    process = subprocess.Popen(
        make_command("shard", source, output_directory, "--size", 128, "--shard-size", 10)
    )
    while not (output_directory / ".unfinished/shard-000001.json").exists():
        assert process.poll() is None
        time.sleep(0.002)
    workers = psutil.Process(process.pid).children()
    process.kill()
    process.wait()
    assert workers
    assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in psutil.wait_procs(workers, timeout=5)[1])
    mtime_ns = (output_directory / ".unfinished/shard-000000.tar").stat().st_mtime_ns
    write_shards(source, output_directory, 128, shard_size=10)
    write_shards(source, tmp_path / "uninterrupted", 128, shard_size=10)
    assert (output_directory / "shard-000000.tar").stat().st_mtime_ns == mtime_ns
    assert read_directory(output_directory) == read_directory(tmp_path / "uninterrupted")


def test_verify_reports_missing_truncated_and_modified_shards(source, output_directory):
    write_shards(source, output_directory, 8, shard_size=10)
    (output_directory / "shard-000000.tar").unlink()
    os.truncate(output_directory / "shard-000001.tar", 2048)
    (modified := output_directory / "shard-000002.tar").write_bytes(
        modified.read_bytes().replace(b"name", b"Name", 1)
    )
    report = run_wbgan("verify", output_directory, fails=True).stderr
    for message in ("3 of 4", "000000.tar is missing", "000001.tar is truncated", "000002.tar is modified"):
        assert message in report


def test_image_files_decode_like_their_shards(tmp_path, output_directory):
    (source := tmp_path / "source").mkdir()
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (90, 70, 3), np.uint8)).save(source / "a.jpg")
    archive = shutil.make_archive(tmp_path / "packed", "zip", source)
    write_shards(source, output_directory, 16)
    unpacked, zipped, sharded = (open_images(str(path), 16) for path in (source, archive, output_directory))
    assert np.array_equal(unpacked.read(np.arange(1))[0], sharded.read(np.arange(1))[0])
    assert unpacked.fingerprint == zipped.fingerprint
    assert open_images(archive, None).shape.size == 70
    assert open_images(str(write_files(source, {"a.jpg": 1})), 16).fingerprint != zipped.fingerprint
    with pytest.raises(UserError, match=r"wbgan shard \S+source SHARDS --size 16"):
        open_dataset(str(source), 16)


@pytest.mark.parametrize(
    ("colour", "channels", "has_hint"), [((9, 9, 9), 3, True), ((9, 9, 90), 3, False), ((9, 9, 9), 1, False)]
)
def test_grey_images_cause_channels_hint(tmp_path, output_directory, capsys, colour, channels, has_hint):
    (source := tmp_path / "source").mkdir()
    Image.new("L", (16, 16), 50).save(source / "a.png")
    image = Image.new("RGB", (16, 16))
    image.putpixel((5, 5), colour)
    image.save(source / "b.png")
    write_shards(source, output_directory, 16, channels=channels)
    assert ("--channels 1" in capsys.readouterr().err) == has_hint
