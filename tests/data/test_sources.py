"""Common data set layouts give each image once with its label, or an error that names the cause."""

import io
import json
import pickle
import re

import numpy as np
import pytest
from commands import run_wbgan
from PIL import Image
from streams import (
    encode_pixels,
    make_flat_png,
    make_photo,
    make_tar,
    make_zip,
    read_classes_by_image_id,
    read_directory,
    read_shard_pixels,
    write_files,
)

from wbgan_dist.data.dataset import open_dataset
from wbgan_dist.data.index import read_index
from wbgan_dist.data_tools.shard import write_shards
from wbgan_dist.data_tools.verify import verify_shards
from wbgan_dist.system.errors import UserError

BATCH = np.random.default_rng(0).integers(0, 256, (6, 8, 8, 3), np.uint8)


def serialize_arrays(*arrays, save=np.save, **named_arrays):
    save(file := io.BytesIO(), *arrays, **named_arrays)
    return file.getvalue()


WEBDATASET = {
    "pets-train-0000.tar": make_tar({}),
    "pets-train-0001.tar": make_tar(
        {"a.cls": b"2", "a.png": 1, "a.mask.png": 91, "b.img": 2, "b.cls": b"0\n"}
    ),
    "pets-train-0002.tar": make_tar({"c.png": 3, "c.npy": serialize_arrays(BATCH[0]), "c.cls": b"2"}, "w:gz"),
    "pets-validation-0000.tar": make_tar({"d.png": 4, "d.cls": b"1"}),
}


def test_sharding_and_training_read_same_webdataset_samples(shard, tmp_path):
    assert read_classes_by_image_id(shard(WEBDATASET)) == {1: "2", 2: "0", 3: "2"}
    assert read_classes_by_image_id(tmp_path / "source") == {1: "2", 2: "0", 3: "2"}
    verify_shards(str(tmp_path / "source"))
    assert read_classes_by_image_id(shard(WEBDATASET, split="val", labels="cls")) == {4: "1"}
    all_images = read_classes_by_image_id(shard(WEBDATASET, every_image=True, labels="none"))
    assert sorted(all_images) == [1, 2, 3, 91]
    with pytest.raises(UserError, match=r"typo\.csv gives no labels"):
        shard(WEBDATASET, labels="typo.csv")


def test_training_rejects_images_outside_tars(shard, tmp_path):
    files = {"a.tar": make_tar({"a.png": 1}), "more/b.png": 2}
    assert sorted(read_classes_by_image_id(shard(files))) == [1, 2]
    with pytest.raises(UserError, match=r"more/b\.png in addition to its tars"):
        open_dataset(str(tmp_path / "source"), 8)


def test_resharding_keeps_classes(shard, tmp_path):
    write_shards(shard({"cat/a.png": 1, "dog/b.png": 2}, labels="folders"), tmp_path / "again", 4)
    assert read_classes_by_image_id(tmp_path / "again") == {1: "cat", 2: "dog"}


def test_image_pairs_are_rejected_until_only_is_given(shard):
    files = {"a.tar": make_tar({"0.jpg": 1, "0.png": 91, "1.jpg": 2, "1.png": 92})}
    with pytest.raises(UserError, match=r"\d\.jpg and \d\.png.*--only '\*\.jpg'"):
        shard(files)
    assert sorted(read_classes_by_image_id(shard(files, only="*.jpg"))) == [1, 2]


@pytest.mark.parametrize("make_outer_archive", [make_tar, lambda files: make_tar(files, "w:gz"), make_zip])
def test_nested_archives_give_one_class_each(shard, make_outer_archive):
    inner = {"n01440764.tar": make_tar({"a.JPEG": 1, "b.JPEG": 2}), "n01443537.zip": make_zip({"c.JPEG": 3})}
    name = "ILSVRC2012_img_train." + ("zip" if make_outer_archive is make_zip else "tar")
    output_directory = shard({name: make_outer_archive(inner)}, labels="folders")
    assert read_classes_by_image_id(output_directory) == {1: "n01440764", 2: "n01440764", 3: "n01443537"}


@pytest.mark.parametrize("labels", [None, "dataset.json", "label"])
@pytest.mark.parametrize("is_zipped", [False, True])
def test_stylegan_labels_come_from_dataset_json(shard, labels, is_zipped):
    files = {f"{n // 3:05}/img{n:08}.png": n for n in range(6)}
    files["dataset.json"] = json.dumps({"labels": [[name, n % 2] for name, n in files.items()]}).encode()
    files = {"set.zip": make_zip(files)} if is_zipped else files
    assert read_classes_by_image_id(shard(files, labels=labels)) == {n: str(n % 2) for n in range(6)}
    with pytest.raises(UserError, match=r"buckets .* --labels dataset\.json"):
        shard(files, labels="folders")


def test_stylegan_null_labels_give_unlabelled_shards(shard):
    files = {"00000/img00000000.png": 1, "dataset.json": b'{"labels": null}'}
    assert read_classes_by_image_id(shard(files)) == {1: None}


@pytest.mark.parametrize("labels", [None, "label", "metadata.csv"])
def test_each_split_uses_its_metadata_file(shard, tmp_path, labels):
    files = {"train/0.png": 1, "train/1.png": 2, "test/0.png": 3}
    files["train/metadata.csv"] = b"file_name,text,label\n0.png,x,dog\n1.png,y,Cat\n"
    files["test/metadata.csv"] = b"label;file_name\r\ndog;0.png\r\n"
    assert read_classes_by_image_id(shard(files, labels=labels)) == {1: "dog", 2: "Cat", 3: "dog"}
    assert read_index(str(shard(files, labels=labels, split="test"))).classes == ["Cat", "dog"]
    output_directory = shard(files, labels=str(tmp_path / "source/train/metadata.csv"), split="train")
    assert read_classes_by_image_id(output_directory) == {1: "dog", 2: "Cat"}


def test_metadata_file_does_not_label_other_split(shard):
    files = {"train/0.png": 1, "test/0.png": 2, "train/metadata.csv": b"file_name,label\n0.png,dog\n"}
    with pytest.raises(UserError, match="gives no labels"):
        shard(files, labels="label", split="test")


def test_label_file_in_separate_archive_directory_is_used(shard):
    files = {"images/0.png": 1, "about/classes.txt": b"0.png dog\n"}
    assert read_classes_by_image_id(shard({"a.zip": make_zip(files)}, labels="classes.txt")) == {1: "dog"}


def test_captions_are_classes_only_on_request(shard):
    files = {"a.png": 1, "metadata.jsonl": b'{"file_name": "a.png", "text": "A cat."}\n'}
    assert read_classes_by_image_id(shard(files)) == {1: None}
    assert read_classes_by_image_id(shard(files, labels="text")) == {1: "A cat."}


@pytest.mark.parametrize(
    "files",
    [
        {"00000/00000.png": 1, "01000/01000.png": 2},  # FFHQ
        {"00000.tar": make_tar({"b.png": 1}), "00001.tar": make_tar({"a.png": 2})},
        {"part1/b.png": 1, "part2/a.png": 2},
    ],
)
def test_buckets_are_not_classes(shard, files):
    with pytest.raises(UserError, match="buckets"):
        shard(files, labels="folders")


def test_numbered_classes_are_not_buckets(shard):
    signs = {"00000/00000_00000.ppm": 1, "00000/00000_00001.ppm": 2, "00001/00000_00000.ppm": 3}  # GTSRB
    assert read_classes_by_image_id(shard(signs, labels="folders")) == {1: "00000", 2: "00000", 3: "00001"}
    assert read_classes_by_image_id(shard({"0/0.png": 1, "1/1.png": 2}, labels="folders")) == {1: "0", 2: "1"}


def test_directories_of_other_splits_are_not_classes(shard):
    files = {
        "train/n1/images/a.png": 1,
        "train/n2/images/b.png": 2,
        "val/images/c.png": 3,
        "extra/x/d.png": 4,
    }
    assert read_index(str(shard(files, labels="folders", split="train"))).classes == ["n1", "n2"]
    with pytest.raises(UserError, match="gives no labels"):
        shard(files, labels="folders", split="val")
    with pytest.raises(UserError, match=r"has no label.*--split"):
        shard(files, labels="folders")


@pytest.mark.parametrize(
    ("archive", "archive_prefix", "extracted_prefix"),
    [("archive.zip", "pets/", "pets/"), ("pets.tar", "", "pets/")],
)
@pytest.mark.parametrize("count", [1, 4])
def test_partly_extracted_archive_gives_each_image_once(
    shard, archive, archive_prefix, extracted_prefix, count
):
    names = ["cat/0.png", "cat/1.png", "dog/0.png", "dog/1.png"]
    files = {
        archive: (make_zip if archive_prefix else make_tar)(
            {archive_prefix + name: n for n, name in enumerate(names)}
        )
    }
    files |= {extracted_prefix + name: n for n, name in enumerate(names[:count])}
    actual = read_classes_by_image_id(shard(files, labels="folders"))
    assert actual == {0: "cat", 1: "cat", 2: "dog", 3: "dog"}


def test_two_partly_extracted_archives_give_each_image_once(shard):
    files = {"0.png": 0, "1.png": 1}
    source = {"a.zip": make_zip(files), "a.tar": make_tar(files), "a/0.png": 0}
    assert sorted(read_classes_by_image_id(shard(source))) == [0, 1]


def test_dots_in_names_do_not_make_secondary_images(shard):
    names = [
        "St.png",
        "St. Ann.png",
        "St. Paul.png",
        "Mt.png",
        "Mt. Ann.png",
        "Mt. Paul.png",
        "cat.0.png",
        "cat.png",
    ]
    assert len(read_classes_by_image_id(shard({name: n for n, name in enumerate(names)}))) == 8


def test_archive_with_same_names_and_other_content_is_read(shard):
    assert sorted(read_classes_by_image_id(shard({"0.png": 1, "more.zip": make_zip({"0.png": 2})}))) == [1, 2]


def test_resized_copies_are_rejected_until_only_is_given(shard):
    files = {f"hq/data{side}/{n:05}.jpg": make_photo(n, side, "JPEG") for side in (32, 128) for n in range(6)}
    with pytest.raises(UserError, match=r"6 look like copies.*--only '!\*/data32/\*'"):
        shard(files)
    assert len(read_shard_pixels(shard(files, only="*/data128/*"))) == 6
    assert len(read_shard_pixels(shard(files, every_image=True))) == 12


def test_fixed_camera_frames_are_not_flagged_as_copies(shard):
    frames = np.stack([np.asarray(Image.open(io.BytesIO(make_photo(0, 64))))] * 12)
    for n, frame in enumerate(frames):
        frame[30:33, 5 * n : 5 * n + 3] = 0
    files = {f"day{n // 6}/{n % 6}.png": encode_pixels(frame) for n, frame in enumerate(frames)}
    assert len(read_shard_pixels(shard(files))) == 12


def test_suggested_pattern_excludes_identical_masks(shard):
    files = {
        f"{kind}/scans/{n}.png": make_photo((n, k), 128) for k, kind in enumerate("ab") for n in range(4)
    }
    masks = {name.replace("scans", "masks"): encode_pixels(np.zeros((128, 128), np.uint8)) for name in files}
    with pytest.raises(UserError, match="look like masks") as caught:
        shard(files | masks)
    pattern = re.search("--only '(.*)'", str(caught.value))[1]
    assert np.array_equal(
        read_shard_pixels(shard(files | masks, only=pattern)), read_shard_pixels(shard(files))
    )


@pytest.mark.parametrize(("levels", "format"), [((1, 2), "PNG"), ((0, 255), "PNG"), ((0, 255), "JPEG")])
def test_mask_directory_is_rejected_until_only_is_given(shard, levels, format):
    disc = np.hypot(*np.mgrid[-128:128, -128:128]) < 70
    files = {f"images/{n}.jpg": make_photo(n, 256, "JPEG") for n in range(4)}
    mask = encode_pixels(np.uint8(np.choose(disc, levels)), format)
    masks = {f"annotations/trimaps/{n}.{format}": mask for n in range(4)}
    with pytest.raises(UserError, match=r"4 look like masks.*--only '!annotations/\*'"):
        shard(files | masks)
    assert len(read_shard_pixels(shard(files | masks, only="images/*"))) == 4
    assert len(read_shard_pixels(shard(files | masks, every_image=True))) == 8


@pytest.mark.parametrize(
    ("name", "only"),
    [
        ("scans/{}_mask.png", "!*_mask*"),
        ("truth/{}_Segmentation.png", "!truth/*"),
        ("scans/masks/{}.png", "!*/masks/*"),
    ],
)
def test_mask_error_suggests_excluding_pattern(shard, name, only):
    disc = encode_pixels(255 * np.uint8(np.hypot(*np.mgrid[-64:64, -64:64]) < 40))
    files = {f"scans/{n}.png": make_photo(n, 128) for n in range(4)}
    masks = {name.format(n): disc for n in range(4)}
    with pytest.raises(UserError, match=f"look like masks.*--only '{re.escape(only)}'"):
        shard(files | masks)
    assert np.array_equal(read_shard_pixels(shard(files | masks, only=only)), read_shard_pixels(shard(files)))
    assert (
        len(read_shard_pixels(shard(files | {name.format(n): make_photo(n + 4, 128) for n in range(4)}))) == 8
    )


@pytest.mark.parametrize("is_zipped", [False, True])
def test_system_directories_are_ignored(shard, is_zipped):
    files = {"a.jpg": 1, "@eaDir/a.jpg/SYNOFILE_THUMB_M.jpg": 2, "$Recycle.Bin/b.jpg": 3, "#recycle/c.jpg": 4}
    assert list(read_classes_by_image_id(shard({"disk.zip": make_zip(files)} if is_zipped else files))) == [1]


def test_lost_and_found_is_allowed_in_source_and_output(shard, tmp_path):
    (tmp_path / "out/lost+found").mkdir(parents=True)
    assert list(read_classes_by_image_id(shard({"a.png": 1, "lost+found/#12": 2}))) == [1]


def test_unreadable_directory_raises(shard, monkeypatch):
    monkeypatch.setattr("os.access", lambda path, mode: path.name != "private")  # root may read any
    with pytest.raises(UserError, match=r"Permission denied for \S+/private\. "):
        shard({"a.png": 1, "private/b.png": 2})


def test_skipped_image_warnings_are_limited(shard, capsys):
    output_directory = shard({"a.png": 1} | {f"{n}.jpg": b"text" for n in range(9)}, skip_bad=True)
    assert capsys.readouterr().err.count("not an image") == 5
    assert (output_directory / "skipped.txt").read_text().count("not an image") == 9


def test_repeated_names_and_single_duplicate_are_accepted(shard):
    files = {f"{label}/{n}.png": make_photo(10 * label + n, 16) for label in range(3) for n in range(10)}
    assert len(read_shard_pixels(shard(files | {"2/0.png": files["1/0.png"]}))) == 30


@pytest.mark.parametrize(
    ("name", "data", "options"),
    [
        ("a.npy", serialize_arrays(BATCH), {}),
        ("a.npy", serialize_arrays(np.asfortranarray(BATCH)), {}),
        ("a.npy", serialize_arrays(BATCH.transpose(0, 3, 1, 2) / 255), {}),
        ("a.npy", serialize_arrays((BATCH / 127.5 - 1).astype(">f4")), {"value_range": (-1, 1)}),
        ("a.npz", serialize_arrays(BATCH, np.arange(6), sigma=np.eye(9), save=np.savez_compressed), {}),
        ("a.zip", make_zip({f"{n}.npy": serialize_arrays(image) for n, image in enumerate(BATCH)}), {}),
    ],
    ids=["c order", "fortran", "channels first", "signed", "with statistics", "file per image"],
)
def test_array_layouts_decode_to_same_images(shard, name, data, options):
    assert np.array_equal(read_shard_pixels(shard({name: data}, **options)), BATCH)


def test_binary_array_is_scaled_by_value_range(shard):
    assert np.array_equal(
        read_shard_pixels(shard({"a.npy": serialize_arrays(BATCH // 128)}, value_range=(0, 1))),
        BATCH // 128 * 255,
    )


def test_keras_mnist_keeps_splits_and_labels(shard):
    digits = np.arange(1, 8, dtype=np.uint8)[:, None, None] * np.ones((8, 8), np.uint8)
    arrays = {"x_train": digits[:2], "y_train": [7, 8], "x_test": digits[2:], "y_test": [8] * 5}
    output_directory = shard(
        {"mnist.npz": serialize_arrays(save=np.savez, **arrays)}, split="train", labels="y_train"
    )
    assert read_classes_by_image_id(output_directory) == {1: "7", 2: "8"}


def test_arrays_are_ignored_among_image_files(shard):
    files = {"a.png": 1, "b.png": 2, "c.npy": serialize_arrays(BATCH[0]), "d.npy": b""}
    assert read_classes_by_image_id(shard(files)) == {1: None, 2: None}


class UnpicklingDetector:
    def __reduce__(self):
        return pytest.fail, ("A pickle was loaded.",)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.npy": serialize_arrays(np.array([UnpicklingDetector()]))}, "holds pickles"),
        ({"a.npy": serialize_arrays(BATCH)[:-1]}, "truncated"),
        ({"a.npy": serialize_arrays(np.zeros((50, 3072), np.uint8))}, r"\(50, 3072\)"),
        ({"a.npy": serialize_arrays(BATCH / 127.5 - 1)}, "--range"),
        ({"a.npy": serialize_arrays(BATCH.astype(np.int64))}, "nearly black.*--range"),
        ({"a.npy": serialize_arrays(BATCH // 128)}, "nearly black.*--range"),
        (
            {
                "a.npz": serialize_arrays(BATCH.repeat(50, 0), [], save=np.savez).replace(
                    BATCH[5].tobytes(), bytes(192)
                )
            },
            "damaged",
        ),
        ({"a.npz": serialize_arrays(images=BATCH, masks=BATCH, save=np.savez)}, "images both in.*--only"),
        ({"a.npy": serialize_arrays(BATCH), "grid.png": 1}, "images both in.*--only"),
        ({"church_lmdb/data.mdb": bytes(10**5), "preview.png": 1}, "lmdb.*--only"),
        ({"church_lmdb/data.mdb": b"x", "church_lmdb/lock.mdb": b"x"}, "lmdb.*data.py export"),
        (
            {
                "c.tar.gz": make_tar(
                    {"cifar-10-batches-py/data_batch_1": pickle.dumps(UnpicklingDetector())}, "w:gz"
                )
            },
            "CIFAR.*parquet",
        ),
        ({"train-images-idx3-ubyte.gz": b"x"}, "MNIST's idx.*mnist.npz"),
    ],
)
def test_unreadable_source_error_has_hint(shard, files, message):
    with pytest.raises(UserError, match=message):
        shard(files)


def test_12_bit_images_require_value_range(shard):
    ramp = np.arange(64).reshape(8, 8) * 65
    files = {f"{n}.png": encode_pixels((ramp // (n + 1)).astype(np.uint16)) for n in range(2)}
    with pytest.raises(UserError, match=r"nearly black.*--range 0,4095"):
        shard(files)
    assert np.array_equal(
        read_shard_pixels(shard(files, channels=1, value_range=(0, 4095)))[0], np.rint(ramp / 4095 * 255)
    )


@pytest.mark.parametrize(
    ("value_range", "warning"),
    [((0, 255), "values clipped"), ((0, 65535), "use under 10%"), ((0, 4095), None), ((1000, 2000), None)],
)
def test_mismatched_value_range_logs_warning(shard, capsys, value_range, warning):
    pixels = (np.arange(64).reshape(8, 8) * 65).astype(np.uint16)
    shard({"0.png": encode_pixels(pixels), "1.png": encode_pixels(pixels.T)}, value_range=value_range)
    assert re.findall("values clipped|use under 10%", capsys.readouterr().err) == [warning] * bool(warning)


@pytest.mark.parametrize(
    ("directories", "labels", "is_suggested"),
    [
        ("cat dog", None, True),
        ("cat dog", "none", False),
        ("cat cat", None, False),
        ("part1 part2", None, False),
    ],
)
def test_class_directories_suggest_labels_option(shard, capsys, directories, labels, is_suggested):
    shard({f"{name}/{index}.png": index for index, name in enumerate(directories.split())}, labels=labels)
    assert ("add --labels folders" in capsys.readouterr().err) == is_suggested


def test_index_version_2_is_used_only_for_rectangles_and_grey(shard):
    files = {"a.png": make_flat_png(200, (8, 8)), "notes.txt": b""}
    assert read_index(str(shard(files))).version == 1
    output_directory = shard(files, "16x8", channels=1, crop="pad")
    assert (read_index(str(output_directory)).version, read_index(str(output_directory)).size) == (2, "16x8")
    assert read_shard_pixels(output_directory).tolist() == [[[255] * 4 + [200] * 8 + [255] * 4] * 8]
    verify_shards(str(output_directory))


def test_holdout_is_disjoint_and_order_independent_with_same_classes(shard):
    files = {f"{'abc'[n % 3]}/{n}.png": n for n in range(30)}
    output_directory = shard(files, labels="folders", holdout=2)
    train, held_out, expected_files = (
        read_classes_by_image_id(output_directory),
        read_classes_by_image_id(output_directory / "holdout"),
        read_directory(output_directory / "holdout"),
    )
    assert (len(train), len(held_out)) == (28, 2) and train | held_out == {n: "abc"[n % 3] for n in range(30)}
    assert read_index(str(output_directory / "holdout")).classes == ["a", "b", "c"]
    shard({"set.zip": make_zip(dict(reversed(files.items())))}, labels="folders", holdout=2)
    assert read_directory(output_directory / "holdout") == expected_files
    (output_directory / "holdout/shard-000000.tar").unlink()
    with pytest.raises(UserError, match=r"holdout/shard-000000\.tar is missing"):
        verify_shards(str(output_directory))
    with pytest.raises(UserError, match="less than the image count of 30, got 30"):
        shard(files, holdout=30)
    assert not (shard(files) / "holdout").exists()  # its images are now trained on


def test_unrelated_holdout_directory_is_preserved(shard):
    files = {"a.png": 1, "b.png": 2}
    write_files(shard(files), {"holdout/shard-000000.tar": b"mine"})
    with pytest.raises(UserError, match="holdout holds other files"):
        shard(files, holdout=1)
    assert (shard(files) / "holdout/shard-000000.tar").read_bytes() == b"mine"


def test_unfinished_shards_inside_source_are_not_read(tmp_path):
    source = write_files(tmp_path / "source", {"a.png": 1, "b.png": 2})
    write_shards(source, output_directory := source / "shards", 8)
    (output_directory / "index.json").unlink()
    (output_directory / ".unfinished").mkdir()
    assert write_shards(source, output_directory, 8).images == 2


def test_url_source_is_rejected_without_leaking_credentials(tmp_path):
    url = "https://me:hunter2@127.0.0.1/a.zip?token=hunter2"
    stderr = run_wbgan("shard", url, tmp_path / "out", "--size", 8, fails=True).stderr
    assert "not a URL" in stderr and "hunter2" not in stderr


def test_run_sample_grids_are_ignored(tmp_path):
    grids = ["samples/step-00000004.png", "neighbours/20260101-120000-000001.png"]
    files = {f"runs/a/{name}": 9 for name in grids} | {"a.png": 1, "frames/step-00000004.png": 2}
    source = write_files(tmp_path / "source", files)
    (source / "runs/a/starts.jsonl").touch()
    assert write_shards(source, tmp_path / "out", 8).images == 2
    for directory in ("runs", "runs/a/samples"):
        with pytest.raises(UserError, match="only sample grids"):
            write_shards(source / directory, tmp_path / "none", 8)
