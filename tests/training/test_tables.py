import csv
import re

import pytest

from cotbox_clinic.errors import ClinicError
from cotbox_clinic.training.data.tables import parse_number, parse_required_text, parse_split, read_table

PARSERS = {"image": parse_required_text, "split": parse_split, "x": parse_number}


@pytest.mark.parametrize(
    "text",
    [
        'image,split,x\n"a, b.jpg",test,1.5\n',
        "\ufeffimage;split;x\r\na, b.jpg;test;1,5\r\n",
        "image\tsplit\tx\ra, b.jpg\ttest\t1.5",
        'sep=,\nBoxes,,\n\n Image , SPLIT ,x,,\n,,\n "a, b.jpg", Test ,"1,50",,\n\n',
        'note,x,split,image\n"two\nlines",1.5E+00,test,"a, b.jpg"\n',
    ],
)
def test_spreadsheet_variants_give_the_same_rows(tmp_path, text):
    (path := tmp_path / "table.csv").write_bytes(text.encode())
    assert read_table(path, PARSERS) == [{"image": "a, b.jpg", "split": "test", "x": 1.5}]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"image,split\na,test", "no header row with the columns image, split, x"),
        (b"image,split,x,X\na,test,1,2", "line 1: the column x occurs more than once"),
        (b"image,split,x\na,val,1", "line 2: split is 'val', and must be one of train, validate, test"),
        (b"image,split,x\n\na,test,1,5", "line 3: the row has 4 fields, and the header has 3"),
        (b"image,split,x\na,test", "line 2: the row has 2 fields"),
        (b"image,split,x\n,test,1", "line 2: image is empty"),
        (b"image;split;x\na;test;1,024", "line 2: x is '1,024', which is ambiguous"),
        (b"image,split,x\na,test,NaN", "line 2: x is 'NaN', and must be a number"),
        ("image,split,x".encode("utf-16"), "is not UTF-8 text"),
    ],
)
def test_invalid_table_is_refused_with_its_line_and_value(tmp_path, content, message):
    (path := tmp_path / "table.csv").write_bytes(content)
    with pytest.raises(ClinicError, match=re.escape(message)):
        read_table(path, PARSERS)


def test_published_table_reads_as_the_csv_module_reads_it(data):
    path = data / "nih-chest/labels.csv"
    with path.open(newline="") as lines:
        expected = list(csv.DictReader(lines))
    assert read_table(path, {"image": str, "patient": str, "split": parse_split, "labels": str}) == expected
