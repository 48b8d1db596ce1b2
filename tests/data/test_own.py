import csv
import io
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from crowdops.data import own
from crowdops.data.datasets import read_dataset
from crowdops.data.errors import InputError
from crowdops.data.own.table import read_table

from .synthetic import write_photo

CLEAN = "image,x,y\na.jpg,10.5,20\na.jpg,1024,7.25\nb.jpg,,\n"
EXPECTED = {"a.jpg": [[10.5, 20], [1024, 7.25]], "b.jpg": []}


@pytest.fixture
def folder(tmp_path):
    for name in ("a.jpg", "b.jpg"):
        write_photo(tmp_path / "images" / name)
    return tmp_path


def read(path, content=None, **options):
    if content is not None:
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(
            json.dumps(content).encode() if isinstance(content, dict) else content.encode("utf-8", "surrogateescape")
        )
    return {sample.image.name: sample.points.tolist() for sample in read_dataset(path, **options)}


def coco(*annotations, width=80):
    images = [{"id": n, "file_name": name, "width": width, "height": 64} for n, name in enumerate(("a.jpg", "b.jpg"))]
    return {
        "images": images,
        "categories": [{"id": 1, "name": "Head"}, {"id": 2, "name": "car"}],
        "annotations": [{"id": 7, "image_id": 0, "category_id": 1} | annotation for annotation in annotations],
    }


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        'Heads, gate 3\n\n,,\n"File Name", X (px) , Y (px),\n\nA.JPG , 10.5, 20,\na,"1,024",7.25\n,,\nb.jpg\n',
        "sep=;\nimage;x;y\na.jpg;10,5;20\nimage;x;y\na.jpg;1.024;7,250\nb.jpg;;\n",
        "Z\udce4hlung\ny,note,x,path\n20,caf\udce9,10.5,C:\\me\\images\\a.jpg\n,,,b.jpg\n7.25,,1.024e3,images/a.jpg\n",
        "filename,width,height,class,xmin,ymin,xmax,ymax\na.jpg,80,64,p,10,18,11,22\na.jpg,80,64,P,1020,7,1028,7.5\nb.jpg",
        "image,left,top,w,h\na.jpg,10,18,1,4\na.jpg,1020,7,8,0.5\nb.jpg\n",
        "image,cx,cy,w,h\na.jpg,10.5,20,1,4\na.jpg,1 024,7.25,8,0.5\nb.jpg\n",
    ],
)
def test_a_csv_as_saved_or_typed_reads_as_the_clean_one(folder, text):
    assert read(folder / "heads.csv", text) == EXPECTED
    assert read(folder) == EXPECTED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "found no header"),
        ("a.jpg,1,2\n", "found no header"),
        ("image,x,y\n", "no annotated photos"),
        ("image,x,y\na.jpg,5,\n", "line 2: y is empty"),
        ("image,x,y\na.jpg,5,6\na.jpg,nan,6\n", "line 3: x is 'nan'"),
        ("image,x,y\na.jpg,1e999,6\n", "not a finite number"),
        ("image,x,y\na.jpg,10,5,20,5\n", "line 2: has more cells"),
        ("image,x,y,\na.jpg,10,5,20\n", "line 2: has more cells"),
        ("image,x,y\na.jpg,5,6\n,7,8\n", "line 3: names no image"),
        ("image,x,y\nc.jpg,5,6\n", "line 2: 'c.jpg' is no image"),
        ("image,x,y\nelsewhere/a.jpg,5,6\n", "is no image"),
        ("image;x;y\na.jpg;1,024;6\n", "line 2: x is '1,024'; write 1024 or 1.0240"),
        ("image;x;y\na.jpg;1.024;6\n", "write 1024 or 1.0240"),
        ("image,x,y,w,h\na.jpg,5,6,2,2\n", "corner or a centre"),
        ("image,x,X,y\na.jpg,5,6,2\n", "both 'x' and 'X'"),
        ("image,x,y\na.jpg,0.5,0.25\n", "must be pixels"),
        ("image,x,y,label\na.jpg,5,6,head\na.jpg,5,6,car\n", "several labels.*--label"),
    ],
)
def test_a_malformed_or_ambiguous_csv_is_refused(folder, text, message):
    with pytest.raises(InputError, match=f"heads.csv.*{message}"):
        read(folder / "heads.csv", text)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    points=st.lists(st.tuples(*[st.integers(-500, 999_999).map(lambda n: n / 100)] * 2), min_size=1, max_size=5),
    name=st.text('ab,;"é .', min_size=1, max_size=6).map(lambda text: f"p{text}.jpg"),
    separator=st.sampled_from(",;\t|"),
    marks=st.sampled_from([".", ",", ".,", ",.", ", ", ".'"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_any_locale_round_trips(points, name, separator, marks, quoting):
    locale = {ord("."): marks[0], ord(","): marks[1:]}
    text = io.StringIO()
    rows = [(name, *(f"{value:,.2f}".translate(locale) for value in point)) for point in points]
    csv.writer(text, delimiter=separator, quoting=quoting).writerows([("image", "x", "y"), *rows])
    (photo,) = read_table(text.getvalue(), Path("heads.csv"))
    assert (photo.name, [mark[:2] for mark in photo.marks]) == (name, points)


def test_a_name_that_fits_two_photos_is_refused(folder):
    write_photo(folder / "more/a.jpg")
    with pytest.raises(InputError, match=r"'a.jpg' could be .*images.a.jpg or .*more.a.jpg"):
        read(folder / "heads.csv", CLEAN)


def test_an_oversized_file_is_refused_unread(folder, monkeypatch):
    monkeypatch.setattr(own, "MAX_BYTES", 10)
    with pytest.raises(InputError, match="the limit for an annotation file"):
        read(folder / "heads.csv", CLEAN)


def test_coco_boxes_keypoints_and_labels(folder):
    document = coco({"bbox": [10, 20, 4, 6]}, {"keypoints": [5, 6, 2]}, {"bbox": [1, 1, 9, 9], "category_id": 2})
    path = folder / "annotations/instances.json"
    assert read(path, document, labels=["head"]) == {"a.jpg": [[12, 23], [5, 6]], "b.jpg": []}
    assert len(read(folder, labels=["head", "car"])["a.jpg"]) == 3
    with pytest.raises(InputError, match="no label 'person', only 'car', 'head'"):
        read(path, labels=["person"])


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (coco({"bbox": [1, 2, 3, 4], "iscrowd": 1}), "annotation 7 marks a whole crowd"),
        (coco({"bbox": [1, 2, 3, 4], "image_id": 9}), "image 9, which is not listed"),
        (coco({}), "'bbox' is missing"),
        (coco(width=160), "made for a 160x64 image"),
        ({"other": 1}, "neither COCO"),
        ('{"images": [', "not a valid JSON file"),
    ],
)
def test_a_malformed_coco_file_is_refused(folder, document, message):
    with pytest.raises(InputError, match=f"heads.json: .*{message}"):
        read(folder / "heads.json", document)


def test_labelme_shapes(folder):
    shapes = {
        "point": [[3, 4]],
        "rectangle": [[20, 30], [10, 10]],
        "circle": [[7, 8], [9, 8]],
        "points": [[1, 2], [5, 6]],
    }
    shapes = [{"label": "head", "shape_type": kind, "points": points} for kind, points in shapes.items()]
    read(folder / "labels/a.json", {"shapes": shapes, "imagePath": "..\\images\\a.jpg"})
    read(folder / "labels/b.json", {"shapes": [], "imageHeight": 64, "imageWidth": 80})
    assert read(folder) == {"a.jpg": [[3, 4], [15, 20], [7, 8], [1, 2], [5, 6]], "b.jpg": []}
    read(folder / "labels/a copy.json", {"shapes": shapes, "imagePath": "a.jpg"})
    with pytest.raises(InputError, match=r"annotates a.jpg, as does"):
        read(folder)


def test_files_named_after_splits_are_never_mixed_up(folder):
    read(folder / "test.csv", "image,x,y\nb.jpg,3,4")
    with pytest.raises(InputError, match=r"no train split among test.csv"):
        read(folder, split="train")
    read(folder / "heads_train.csv", "image,x,y\na.jpg,5,6")
    assert read(folder, split="train") == {"a.jpg": [[5, 6]]}
    assert read(folder) == {"b.jpg": [[3, 4]]}


def test_folders_named_after_splits(tmp_path):
    for split, x in (("train", 5), ("valid", 6)):
        write_photo(tmp_path / split / "a.jpg")
        read(tmp_path / split / "heads.csv", f"image,x,y\na.jpg,{x},9")
    assert read(tmp_path, split="train") == {"a.jpg": [[5, 9]]}
    assert read(tmp_path) == {"a.jpg": [[6, 9]]}


def test_two_tables_in_one_folder_are_ambiguous(folder):
    for name in ("one.csv", "two.csv"):
        read(folder / name, CLEAN)
    with pytest.raises(InputError, match=r"one.csv, two.csv; name one"):
        read(folder)
