"""Label and partition files parse identically in every common dialect, and ambiguous ones are rejected."""

import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from wbgan_dist.data_tools.tables import Table
from wbgan_dist.system.errors import UserError

NAMES = ["faces/000000.jpg", "faces/000001.jpg", "faces/000002.jpg"]
VALUES = ["2", "0", "1"]


@pytest.fixture(scope="module")
def read_values(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tables")

    def read(text, names=NAMES, column=None, extension="csv"):
        path = directory / f"labels.{extension}"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        rows = Table.from_file(path, names).find_rows(names, [column or "label"], required=bool(column))
        return [row.value for row in rows]

    return read


@given(
    separator=st.sampled_from([",", ";", "\t", " ", ", ", "   "]),
    newline=st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    start=st.sampled_from(["", "\ufeff", "\ufeffLabels of March, 2024\n\n", "3\n", "# label\n"]),
    header=st.sampled_from([None, ["image_id", "label"], ["File", "LABEL"], ["id", "kind"]]),
    spelling=st.sampled_from(
        ["{}.jpg", "{}.JPG", '"{}.jpg"', "./faces/{}.jpg", "C:\\faces\\{}.jpg", "{}.png"]
    ),
    step=st.sampled_from([1, -1]),
)
def test_csv_dialect_does_not_change_values(read_values, separator, newline, start, header, spelling, step):
    rows = [[spelling.format(name[6:12]), value] for name, value in zip(NAMES, VALUES, strict=True)]
    lines = [separator.join(row[::step]) for row in [header] * bool(header) + rows]
    assert read_values(start + newline.join(lines)) == VALUES


@pytest.mark.parametrize(
    "text",
    [
        ",image,label\n0,000002.jpg,1\n1,000000.jpg,2\n2,000001.jpg,0\n",  # pandas, with its row numbers
        "image,label,\n000000.jpg,2,a\n000001.jpg,0,b\n000002.jpg,1,c\n",
        "000000.jpg 2.000e+00\n000001.jpg 0.000e+00\n000002.jpg 1.000e+00\n",  # numpy.savetxt
        "000000.jpg,2.0,,\n,,,\n000001.jpg,0.0,,\n000002.jpg,1.0,,\n",
        "000000.jpg,2\n000000.jpg,2\n000001.jpg,0\n000002.jpg,1\n000003.jpg,1\n",
    ],
)
def test_tables_from_other_programs_are_parsed(read_values, text):
    assert read_values(text) == VALUES


PAIRS = list(zip(NAMES, map(int, VALUES), strict=True))
RECORDS = [{"Label": value, "file_name": name, "boxes": [1]} for name, value in PAIRS]


@pytest.mark.parametrize(
    "text",
    [
        json.dumps({"labels": PAIRS}),
        json.dumps({"name": "faces", "Labels": dict(PAIRS)}),
        json.dumps(PAIRS, indent=2),
        json.dumps({name: float(value) for name, value in PAIRS}),
        json.dumps({name: {"label": value, "age": 3} for name, value in PAIRS}),
        json.dumps(RECORDS, indent="\t"),
        json.dumps({"file": NAMES, "labels": VALUES}),
        json.dumps({"file": dict(enumerate(NAMES)), "label": dict(enumerate(VALUES))}),  # pandas
        "\n\n".join(map(json.dumps, RECORDS)) + "\n",
    ],
)
def test_common_json_layouts_are_parsed(read_values, text):
    assert read_values(text, extension="json") == VALUES
    assert read_values("\ufeff" + text.replace("\n", "\r\n"), extension="JSONL") == VALUES


@pytest.mark.parametrize("labels", [["007", "7", "NA"], ["1.1", "1.10", "1.0"], ["m²", "m2", "1e+05"]])
def test_labels_keep_their_spelling(read_values, labels):
    assert (
        read_values("".join(f"{name},{label}\n" for name, label in zip(NAMES, labels, strict=True))) == labels
    )


def test_celeba_attribute_is_found_without_name_column_title(read_values):
    text = "3\r\nBald Male Young \r\n000000.jpg -1  1 -1\r\n000001.jpg  1 -1 -1\r\n000002.jpg -1  1  1\r\n"
    assert read_values(text, column="male") == ["1", "-1", "1"]
    with pytest.raises(UserError, match="no column 'Yung'"):
        read_values(text, column="Yung")


def test_names_may_contain_spaces_accents_and_directories(read_values):
    names = ["a/my cat.png", "b/my cat.png", "b/cafe\u0301.png"]
    assert read_values("a/my cat.png x\nb/my cat.png y\ncafé.png z\n", names) == ["x", "y", "z"]
    with pytest.raises(UserError, match=r"matches both a/my cat\.png and b/my cat\.png"):
        read_values("my cat.png,x\ncafé.png,z\n", names)


def test_paths_may_start_with_slash(read_values):
    names = ["data_256/a/alley/1.jpg", "data_256/b/bar/1.jpg"]
    assert read_values("/b/bar/1.jpg 39\n/a/alley/1.jpg 4\n", names) == ["4", "39"]


def test_bare_numbers_match_zero_padded_names(read_values):
    assert read_values("label,id\n1,2\n0,1\n1,0\n") == ["1", "0", "1"]


def test_whitespace_in_labels_is_normalized(read_values):
    assert read_values('000000.jpg,a b\n000001.jpg,a\xa0b\n000002.jpg,"a\nb"\n') == ["a b"] * 3


def test_celeba_partition_does_not_match_celeba_hq(read_values):
    with pytest.raises(UserError, match="matches none of the images"):
        read_values("000001.jpg 0\n000002.jpg 0\n", ["1.jpg", "2.jpg"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("000000.jpg,2\n000001.jpg,0\n", "no row for faces/000002.jpg"),
        ("000000.jpg,2\n000001.jpg,\n000002.jpg,1\n", "Line 2 .* no value"),
        ("000000.jpg,2\n000001.jpg,0\n000002.jpg,1\n000000.jpg,1\n", "'2' on line 1 and '1' on line 4"),
        ("000000.jpg,2,a\n000001.jpg,0,b\n000002.jpg,1,c\n", "--label-column"),
        ("000000.jpg,2\n".encode("utf-16"), "not UTF-8"),
        ("2,0\n0,1\n1,2\n", "Several columns"),
        ("", "matches none"),
    ],
)
def test_ambiguous_table_is_rejected(read_values, text, message):
    with pytest.raises(UserError, match=message):
        read_values(text)


@pytest.mark.parametrize(
    ("extension", "row"), [("csv", "{}.jpg,1\n"), ("jsonl", '{{"file": "{}.jpg", "label": 1}}\n')]
)
def test_memory_is_small_multiple_of_text_size(read_values, extension, row):
    text = "".join(row.format(f"train/faces/{index:06}") for index in range(30_000))
    tracemalloc.start()
    try:
        assert read_values(text, extension=extension) == ["1"] * 3
        assert tracemalloc.get_traced_memory()[1] < 6 * len(text)
    finally:
        tracemalloc.stop()
