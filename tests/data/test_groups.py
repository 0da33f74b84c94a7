"""Masks, copies, duplicates and missing labels are rejected or reported, and ordinary sets are accepted."""

import io
import re
import shlex

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from streams import encode_pixels, make_photo, read_classes_by_image_id, read_shard_pixels

from wbgan_dist.data.index import read_index
from wbgan_dist.system.errors import UserError

pytestmark = pytest.mark.usefixtures("cache")


def make_pixels(seed, side=64):
    return np.array(Image.open(io.BytesIO(make_photo(seed, side))))


def make_mask(seed):
    return encode_pixels(
        np.random.default_rng(seed).integers(0, 3, (4, 4), np.uint8).repeat(16, 0).repeat(16, 1)
    )


def make_cut_out(seed, radius=22, background=(0, 0, 254), format="JPEG"):
    pixels = make_pixels(seed)
    pixels[np.hypot(*np.mgrid[-32:32, -32:32]) > radius] = background
    return encode_pixels(pixels, format)


def make_files(template, make_file, count=8):
    return {template.format(index): make_file(index) for index in range(count)}


PHOTOS = make_files("jpg/image_{:03}.png", lambda index: make_photo(index, 64))
DERIVED_FILES = {
    "cityscapes": make_files("gtFine/city_{}_gtFine_color.png", make_mask)
    | make_files("gtFine/city_{}_gtFine_labelIds.png", make_mask),
    "CelebAMask-HQ": make_files("CelebAMask-HQ-mask-anno/0/{:05}_hair.png", make_mask)
    | make_files("CelebAMask-HQ-mask-anno/0/{:05}_skin.png", make_mask),
    "masks of a few images": make_files("ground_truth/{}_mask.png", make_mask, 3),
    "unrelated names": {f"jpg/label_{letter}.png": make_mask(0) for letter in "abcd"},
    "cut-outs": make_files("segmim/segmim_{:03}.jpg", make_cut_out),
    "large cut-outs": make_files("z/{}.jpg", lambda index: make_cut_out(index, 32)),
    "depth": make_files("depth/{}.png", lambda index: encode_pixels(make_pixels(50 + index)[..., 0])),
    "two smaller sizes": make_files("small/{}.png", lambda index: make_photo(index, 32))
    | make_files("medium/{}.png", lambda index: make_photo(index, 48)),
    "top level": make_files("{}.png", make_mask),
}


@pytest.mark.parametrize("case", DERIVED_FILES)
def test_suggested_options_select_exactly_the_photos(shard, case):
    with pytest.raises(UserError, match="several types") as caught:
        shard(PHOTOS | DERIVED_FILES[case])
    options = shlex.split(re.search("with (--only .*), or all", str(caught.value))[1])
    actual = read_shard_pixels(shard(PHOTOS | DERIVED_FILES[case], only=options[1::2]))
    assert np.array_equal(actual, read_shard_pixels(shard(PHOTOS)))


@pytest.mark.parametrize(
    "files",
    [
        PHOTOS | make_files("rings/{}.png", lambda index: make_cut_out(50 + index, 24, 255, "PNG")),
        make_files("cats/{}.png", make_mask) | make_files("dogs/{}.png", lambda index: make_mask(50 + index)),
    ],
    ids=["products on white beside photos", "only flat drawings"],
)
def test_classes_with_repeated_names_are_accepted(shard, files):
    assert len(read_shard_pixels(shard(files))) == 16


def test_identical_copies_with_a_common_suffix_are_listed_as_duplicates(shard):
    copies = make_files("image_{:03} copy.png", lambda index: make_photo(index, 64), 3)
    assert len((shard(PHOTOS | copies) / "duplicates.txt").read_text().splitlines()) == 3


@pytest.mark.parametrize(("format", "expected_count"), [("PNG", 6), ("BMP", 12)])
def test_duplicates_are_listed_and_do_not_leak_into_holdout(shard, capsys, format, expected_count):
    """Identical files are chosen together. Equal pixels in another format are moved to the holdout later."""
    files = make_files("a{}.png", lambda index: make_photo(index, 8), 40)
    files |= make_files("b1{}." + format, lambda index: make_photo(index, 8, format), 40)
    output_directory = shard(files, holdout=6, shard_size=16)
    training, held_out = (
        [image.tobytes() for image in read_shard_pixels(path)]
        for path in (output_directory, output_directory / "holdout")
    )
    assert not set(training) & set(held_out) and len(training) + len(held_out) == 80
    assert len(held_out) == expected_count == read_index(str(output_directory / "holdout")).images
    assert f"Duplicates, which are kept: {len(training) // 2}," in capsys.readouterr().err
    lines = (output_directory / "duplicates.txt").read_text() + (
        output_directory / "holdout/duplicates.txt"
    ).read_text()
    assert sorted(re.findall(r"[ab]\d+\.\w+", lines)) == sorted(files)


def test_frequent_placeholder_does_not_fill_the_holdout(shard):
    output_directory = shard({f"{index}.png": index if index < 10 else 255 for index in range(60)}, holdout=5)
    held_out = read_classes_by_image_id(output_directory / "holdout")
    assert len(held_out) == 5 and 255 not in held_out


def make_labelled_files(labels):
    rows = "".join(f"{index}.png,{label}\n" for index, label in enumerate(labels))
    files = {f"{index}.png": index for index in range(len(labels))}
    return files | {"metadata.csv": f"file_name,label\n{rows}".encode()}


@pytest.mark.parametrize("marker", ["NA", "NaN", "#DIV/0!", "#N/A", "?", "None"])
def test_missing_marker_among_numbers_needs_an_option(shard, capsys, marker):
    files = make_labelled_files(["10.0", "2.0", marker])
    with pytest.raises(UserError, match=rf"2\.png has the label '{re.escape(marker)}'.*--missing-labels"):
        shard(files)
    assert read_index(str(shard(files, missing_labels="keep"))).classes == ["2", "10", marker]
    assert read_classes_by_image_id(shard(files, missing_labels="skip")) == {0: "10", 1: "2"}
    summary = capsys.readouterr().err
    assert "with a missing label: 1" in summary and "metadata files" not in summary


def test_words_are_classes_but_na_and_empty_cells_are_missing(shard):
    assert read_index(str(shard(make_labelled_files(["none", "hat"])))).classes == ["hat", "none"]
    assert read_classes_by_image_id(shard(make_labelled_files(["hat", "NA", ""]), missing_labels="skip")) == {
        0: "hat"
    }


def test_parquet_nan_is_missing_and_unread_columns_are_counted(shard, capsys):
    images = [make_photo(index, 8) for index in range(3)]
    table = pa.table({"image": images, "mask": images, "age": [1.0, 2.0, np.nan]})
    pq.write_table(table, file := io.BytesIO())
    with pytest.raises(UserError, match="label 'nan'"):
        shard({"a.parquet": file.getvalue()}, labels="age")
    assert (
        len(read_shard_pixels(shard({"a.parquet": file.getvalue()}, labels="age", missing_labels="skip")))
        == 2
    )
    assert "parquet column mask: 3" in capsys.readouterr().err


def test_unused_metadata_and_class_files_are_counted(shard, capsys):
    shard({"a.png": 1, "b.cls": b"1", "metadata.jsonl": b'{"file_name": "a.png", "text": "A cat."}\n'})
    summary = capsys.readouterr().err
    assert "give no labels: 1" in summary and "class files without an image: 1" in summary
