import json

import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose

from crowdops.data.datasets import hold_back, read_dataset
from crowdops.data.errors import InputError
from crowdops.data.images import image_size

from .synthetic import cells, write_mat, write_photo, write_shanghaitech, write_ucf_cc_50


def assert_points(samples, expected):
    assert len(samples) == len(expected)
    for sample, points in zip(samples, expected, strict=True):
        assert_allclose(sample.points, np.reshape(points, (-1, 2)), rtol=1e-6)


def write_mat_73(path, name, points):
    with h5py.File(path, "w", userblock_size=512) as file:
        file[name] = points.T if len(points) else np.zeros(2, np.uint64)
        if not len(points):
            file[name].attrs["MATLAB_empty"] = 1
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


@pytest.mark.parametrize(
    ("name", "labels", "sigma"), [("part_A", "ground-truth", None), ("part_B_final", "ground_truth", 15)]
)
def test_shanghaitech_in_natural_order_among_strays(tmp_path, name, labels, sigma):
    points = write_shanghaitech(tmp_path / name, train=11, labels=labels)
    for stray in ("Thumbs.db", "._IMG_1.jpg", "IMG_1 (copy).jpg"):
        (tmp_path / name / "train_data/images" / stray).write_bytes(b"stray")
    assert_points(read_dataset(tmp_path / name, "train"), points["train"])
    assert_points(read_dataset(tmp_path), points["test"])
    assert read_dataset(tmp_path)[0].sigma == sigma


def test_the_five_folds_test_each_photo_once(tmp_path):
    write_ucf_cc_50(tmp_path, photos=50)
    for fold in range(1, 6):
        train, test = ([len(s.points) for s in read_dataset(tmp_path, split, fold)] for split in ("train", "test"))
        assert test == list(range(10 * fold - 9, 10 * fold + 1))
        assert sorted(train + test) == list(range(1, 51))
    for fold in (None, 0, 6):
        with pytest.raises(InputError, match="--fold from 1 to 5"):
            read_dataset(tmp_path, "train", fold)


def test_ucf_qnrf(tmp_path):
    for heads, split in enumerate(("Train", "Test"), 1):
        points = write_photo(tmp_path / split / "img_0001.jpg", heads=heads)
        write_mat(tmp_path / split / "img_0001_ann.mat", annPoints=points)
        assert_points(read_dataset(tmp_path, split.lower()), [points])


def test_worldexpo_has_scenes_regions_and_both_mat_versions(tmp_path):
    points = np.array([[10.0, 20.0], [70.0, 30.0]])
    for split, frames in (("train", "train_frame"), ("test", "test_frame/104207")):
        labels = tmp_path / f"{split}_label/104207"
        write_mat(labels / "roi.mat", maskVerticesXCoordinates=[0, 40, 40, 0], maskVerticesYCoordinates=[0, 0, 64, 64])
        for n in range(4):
            write_photo(tmp_path / frames / f"104207_A-{n}.jpg")
        write_mat(labels / "104207_A-0.mat", point_position=points)
        write_mat(labels / "104207_A-1.mat", point_position=[])
        write_mat_73(labels / "104207_A-2.mat", "point_position", points)
        write_mat_73(labels / "104207_A-3.mat", "point_position", points[:0])
        samples = read_dataset(tmp_path, split)
        assert_points(samples, [points, [], points, []])
        assert {sample.scene for sample in samples} == {"104207"}
        assert samples[2].heads((64, 80)).tolist() == [[10, 20]]


def test_smartcity_is_for_testing_only(tmp_path):
    points = write_photo(tmp_path / "images/1.jpg")
    write_mat(tmp_path / "images/1.mat", loc=points)
    assert_points(read_dataset(tmp_path), [points])
    with pytest.raises(InputError, match="SmartCity has no annotated train split"):
        read_dataset(tmp_path, "train")


@pytest.mark.parametrize("kind", ["mat", "json"])
def test_nwpu_is_scored_on_val(tmp_path, kind):
    points = [write_photo(tmp_path / f"images/000{n}.jpg", heads=heads) for n, heads in ((1, 3), (2, 0), (3, 1))]
    (tmp_path / f"{kind}s").mkdir()
    for n, heads in enumerate(points, 1):
        if kind == "mat":
            write_mat(tmp_path / f"mats/000{n}.mat", annPoints=heads)
        else:
            (tmp_path / f"jsons/000{n}.json").write_text(json.dumps({"points": heads.tolist()}))
    (tmp_path / "train.txt").write_bytes(b"0001 1 1\r\n\r\n2 0 0\r\n")
    (tmp_path / "val.txt").write_text("0003 1 1")
    assert_points(read_dataset(tmp_path, "train"), points[:2])
    assert_points(read_dataset(tmp_path), points[2:])
    with pytest.raises(InputError, match="no annotated test split"):
        read_dataset(tmp_path, "test")


def test_jhu(tmp_path):
    (tmp_path / "val/gt").mkdir(parents=True)
    for name, text in (("0001", "10 20 4 5 1 0\n30 40 4 5 1 0\n"), ("0002", ""), ("0003", "7 8 4 5 1 0")):
        write_photo(tmp_path / f"val/images/{name}.jpg")
        (tmp_path / f"val/gt/{name}.txt").write_text(text)
    assert_points(read_dataset(tmp_path, "val"), [[10, 20, 30, 40], [], [7, 8]])


def test_mall_trains_on_its_first_800_frames(tmp_path):
    for n in (1, 800, 801):
        write_photo(tmp_path / f"frames/seq_{n:06}.jpg")
    write_mat(tmp_path / "mall_gt.mat", frame=cells(*({"loc": [[n / 100, 5], [70, 5]]} for n in range(1, 802))))
    write_mat(tmp_path / "perspective_roi.mat", roi={"mask": np.tile(np.arange(80) < 40, (64, 1))})
    assert_points(read_dataset(tmp_path, "train"), [[0.01, 5, 70, 5], [8, 5, 70, 5]])
    (test,) = read_dataset(tmp_path)
    assert_allclose(test.heads((64, 80)), [[8.01, 5]])


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.unlink(), "No such file"),
        (lambda path: path.write_bytes(b""), "not a valid MAT file"),
        (lambda path: path.write_bytes(path.read_bytes()[:200]), "not a valid MAT file"),
        (lambda path: write_mat(path, other=1), "'image_info' is missing"),
        (lambda path: write_mat(path, image_info=cells({"location": np.ones((4, 3))})), r"shape \(4, 3\)"),
        (lambda path: write_mat(path, image_info=cells({"location": [[1, np.nan]]})), "not a finite number"),
    ],
)
def test_a_bad_annotation_is_named_with_its_cause(tmp_path, damage, cause):
    write_shanghaitech(tmp_path)
    damage(tmp_path / "test_data/ground-truth/GT_IMG_2.mat")
    with pytest.raises(InputError, match=f"GT_IMG_2.mat: .*{cause}"):
        read_dataset(tmp_path)


def test_a_wrong_folder_gets_directions(tmp_path):
    with pytest.raises(InputError, match="absent: no such file or folder"):
        read_dataset(tmp_path / "absent")
    with pytest.raises(InputError, match="unknown layout"):
        read_dataset(tmp_path)
    for part in ("part_A", "part_B"):
        write_shanghaitech(tmp_path / part, train=1, test=1)
    with pytest.raises(InputError, match=r"several datasets.*part_A.*part_B"):
        read_dataset(tmp_path)
    with pytest.raises(InputError, match=r"name the dataset's folder, .*part_A$"):
        read_dataset(tmp_path / "part_A/test_data/images")


def test_a_few_strays_are_kept_but_points_for_another_size_are_refused(tmp_path):
    write_ucf_cc_50(tmp_path)
    sample = read_dataset(tmp_path, "test", fold=5)[-1]
    sample.points[0] = 5000
    assert len(sample.heads((64, 80))) == 10
    with pytest.raises(InputError, match=r"10_ann.mat: .* far outside 10.jpg"):
        sample.heads((16, 20))


def test_holding_back_is_a_partition_that_stored_runs_can_repeat():
    assert hold_back(list(range(10)), 0.2) == ([0, 1, 3, 4, 5, 6, 7, 9], [2, 8])
    assert hold_back([1, 2], 0) == ([1, 2], [])
    with pytest.raises(InputError, match="leaves none"):
        hold_back([1], 0.1)


@pytest.mark.parametrize(
    ("part", "split", "photos", "heads"),
    [("A", "train", 300, 162_413), ("A", "test", 182, 78_862), ("B", "train", 400, 49_151), ("B", "test", 316, 39_121)],
)
def test_the_real_shanghaitech(shanghaitech, part, split, photos, heads):
    samples = read_dataset(shanghaitech / f"part_{part}", split)
    assert len(samples) == photos
    assert sum(len(sample.heads(image_size(sample.image))) for sample in samples) == heads
