import csv
import io
import json
import os
import subprocess
import sys

import av
import numpy as np
import pytest
from PIL import Image

from crowdops.cli import main
from crowdops.data.frames import read_frames
from crowdops.data.region import Region
from crowdops.engine.checkpoint import save
from crowdops.models.base import CountSettings

from .data.synthetic import crowd, write_photo, write_video
from .engine import tiny


@pytest.fixture
def model(tmp_path, monkeypatch):
    """Saved as `model` in the current folder, beside `photos/a.png`."""
    monkeypatch.chdir(tmp_path)
    model = tiny.model()
    model.settings = CountSettings((0.3, 0.3, 0.3), (0.1, 0.1, 0.1), scale=1.3, tile=64, margin=16)
    save(model, tmp_path / "model")
    write_photo(tmp_path / "photos/a.png")
    return model


@pytest.fixture
def count(model, capsys):
    def run(*arguments):
        """The exit status, the rows and the error lines."""
        status = main(["count", "-m", "model", "--device", "cpu", "--format", "json", *map(str, arguments)])
        out, err = capsys.readouterr()
        return status, json.loads(out or "[]"), err.splitlines()

    return run


def near(value):
    return pytest.approx(value, abs=1e-3)  # Counts are written with three decimals.


def test_eval_count_and_python_agree_in_a_new_process(model, tmp_path):
    (tmp_path / "heads.csv").write_text("image,x,y\na.png,,")
    commands = [["count", "photos/a.png", "-o", "counts.csv"], ["eval", "heads.csv", "-o", "report"]]
    code = (
        "import crowdops.cli\n"
        f"for command in {commands}: crowdops.cli.main([*command, '-m', 'model', '--device=cpu'])\n"
        "print(crowdops.load('model').count('photos/a.png').count)"
    )
    python = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()[-1]
    (row,) = csv.DictReader((tmp_path / "counts.csv").read_text().splitlines())
    evaluated = json.loads((tmp_path / "report/metrics.json").read_text())["mae"]
    assert [float(python), float(row["count"]), evaluated] == near([model.count("photos/a.png").count] * 3)


def test_one_truncated_image_among_a_hundred(count, tmp_path):
    for number in range(100):
        write_photo(tmp_path / f"many/{number}.JPG", size=(24, 24), seed=number)
    (tmp_path / "many/Thumbs.db").write_bytes(b"stray")
    (tmp_path / "many/37.JPG").write_bytes((tmp_path / "many/37.JPG").read_bytes()[:-60])
    status, rows, errors = count("many")
    assert status == 1
    assert [row["file"] for row in rows] == [os.path.join("many", f"{n}.JPG") for n in range(100) if n != 37]
    assert len(errors) == 1 and "37.JPG" in errors[0] and "truncated" in errors[0]


def test_the_table_is_the_default(model, capsys):
    assert main(["count", "photos", "-m", "model", "--device", "cpu"]) == 0
    expected = f"{model.count('photos/a.png').count:.1f}"
    assert capsys.readouterr().out.split() == ["count", "file", expected, os.path.join("photos", "a.png")]


@pytest.mark.parametrize("name", ["=1+1.png", "@a.png", 'a,"b".png', "é\n.png"])
def test_a_file_name_stays_text_and_still_names_its_file(count, tmp_path, name):
    write_photo(tmp_path / name)
    count(name, "-o", "counts.csv", "--format", "csv")
    (row,) = csv.DictReader(io.StringIO((tmp_path / "counts.csv").read_text(encoding="utf-8")))
    assert row["file"][0] not in "=@"
    assert (tmp_path / row["file"]).samefile(name)


@pytest.mark.parametrize("region", ["0,0,40,64", "0,0 40,0 40,64 0,64", "mask.png"])
def test_a_region_as_a_box_a_polygon_or_a_mask(count, model, region):
    Image.fromarray(np.tile(np.arange(40) < 20, (32, 1))).save("mask.png")
    expected = model.count("photos/a.png", Region.box(0, 0, 40, 64)).count
    assert count("photos", "--region", region)[1][0]["count"] == near(expected)
    assert expected < 0.7 * model.count("photos/a.png").count


def test_a_mask_drawn_on_a_clear_background_is_refused(count):
    mask = Image.new("RGBA", (80, 64))
    mask.paste("white", (0, 0, 40, 64))
    mask.save("mask.png")
    status, _, (error,) = count("photos", "--region", "mask.png")
    assert status == 1 and "opaque black outside" in error


def test_nothing_is_overwritten(count, tmp_path):
    write_photo(tmp_path / "photos/a.jpg")
    write_photo(tmp_path / "photos/sub/a.jpg")
    before = {path: path.read_bytes() for path in tmp_path.rglob("a.*")}
    assert count("photos", "-r", "--overlays", "photos")[0] == 0
    status, _, (error,) = count("photos", "-o", "photos/a.png")
    assert status == 1 and "already exists" in error
    assert {path: path.read_bytes() for path in before} == before
    overlays = sorted(path.relative_to(tmp_path / "photos").as_posix() for path in tmp_path.rglob("a-*"))
    assert overlays == ["a-2.jpg", "a-3.jpg", "sub/a-2.jpg"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.jpg"], "absent.jpg: no such file"),
        (["."], "for subfolders, add -r"),
        (["model"], "model: not a valid image"),
        (["photos", "-m", "photos/a.png"], "a.png: not a valid crowdops checkpoint"),
        (["photos", "--region", "500,500,600,600"], "a.png: the region lies outside"),
        (["photos", "--region", "1,2,3"], "pairs of x and y"),
        (["photos", "--region", "0.1,0.1,0.9,0.9"], "given in pixels"),
        (["photos", "--tile", "100"], "multiples of 16"),
        (["photos", "--device", "cuda:99"], "no device cuda:99"),
        (["photos", "--overlays", "model"], "model: File exists"),
    ],
)
def test_bad_input_gets_one_line(count, arguments, message):
    status, rows, (error,) = count(*arguments)
    assert (status, rows) == (1, [])
    assert message in error


def test_a_video_is_counted_frame_by_frame_with_its_overlay(count, model):
    write_video("clip.mp4", [crowd(heads=3 * number, seed=number)[0] for number in range(7)])
    status, rows, _ = count("clip.mp4", "photos", "--every", "3", "--overlays", "out")
    assert status == 0
    assert [(row["frame"], row["seconds"]) for row in rows] == [(0, 0), (3, 0.3), (6, 0.6), (None, None)]
    with av.open("clip.mp4") as video:
        expected = [model.count(frame.to_image()).count for frame in video.decode()][::3]
    assert [row["count"] for row in rows[:3]] == near(expected)
    with av.open("out/clip.mp4") as video:
        assert [(frame.time, frame.width, frame.height) for frame in video.decode()] == [
            (t, 80, 64) for t in (0, 0.3, 0.6)
        ]


def test_a_phone_video_is_turned_upright(count, tmp_path):
    image = Image.new("RGB", (80, 64))
    image.paste("white", (0, 0, 40, 64))
    write_video("clip.mp4", [image])
    # The track header's matrix, as a phone writes it for a quarter turn clockwise.
    plain, turned = (
        np.array([a << 16, b << 16, 0, -b << 16, a << 16, 0, 0, 0, 1 << 30], ">i4").tobytes()
        for a, b in ((1, 0), (0, 1))
    )
    before, _, after = (tmp_path / "clip.mp4").read_bytes().rpartition(plain)
    (tmp_path / "clip.mp4").write_bytes(before + turned + after)
    (frame,) = read_frames(tmp_path / "clip.mp4")
    upright = frame.decode()
    assert upright.size == (64, 80)
    assert upright.getpixel((32, 10))[0] > 200 > 50 > upright.getpixel((32, 70))[0]


@pytest.mark.parametrize(("name", "options"), [("clip.mp4", {"movflags": "faststart"}), ("clip.mkv", {})])
def test_a_video_that_breaks_off_keeps_its_counts_and_is_reported(count, tmp_path, name, options):
    write_video(name, [crowd((32, 32), seed=number)[0] for number in range(40)], **options)
    assert count(name, "--every", "40")[0] == 0
    data = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(data[: len(data) * 2 // 3])
    status, rows, (error,) = count(name, "--every", "5")
    assert status == 1 and 0 < len(rows) < 8 and name in error


def test_video_without_its_extra_says_what_to_install(count, tmp_path, monkeypatch):
    (tmp_path / "clip.mp4").touch()
    monkeypatch.setitem(sys.modules, "av", None)
    status, rows, (error,) = count("clip.mp4", "photos")
    assert (status, len(rows)) == (1, 1)
    assert "crowdops[video]" in error
