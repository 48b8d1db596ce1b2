import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from PIL import ExifTags, Image, ImageOps

from crowdops.data.errors import InputError
from crowdops.data.images import image_size, list_files, read_image
from crowdops.data.region import Region

from .synthetic import crowd

RGB = crowd()[0]
GREY = RGB.convert("L")
PALETTE = RGB.quantize(64)


@pytest.mark.parametrize(
    ("name", "stored", "shown"),
    [
        ("grey.png", GREY, GREY),
        ("palette.png", PALETTE, PALETTE),
        ("rgba.png", RGB.convert("RGBA"), RGB),
        ("clear.png", Image.new("RGBA", (4, 3), (9, 9, 9, 0)), Image.new("RGB", (4, 3), "white")),
        ("cmyk.tif", RGB.convert("CMYK"), RGB),
        ("deep.png", Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257), GREY),
        ("deep.tif", Image.fromarray(np.asarray(GREY).astype(">u2") * np.array(257, ">u2")), GREY),
        ("float.tif", Image.fromarray(np.asarray(GREY) / np.float32(255)), GREY),
    ],
)
def test_every_mode_reads_as_a_viewer_shows_it(tmp_path, name, stored, shown):
    stored.save(tmp_path / name)
    assert_array_equal(read_image(tmp_path / name), shown.convert("RGB"))


def test_a_cmyk_jpeg_is_not_inverted(tmp_path):
    Image.new("RGB", (16, 16), (200, 30, 90)).convert("CMYK").save(tmp_path / "a.jpg", quality=100)
    assert read_image(tmp_path / "a.jpg").getpixel((8, 8)) == pytest.approx((200, 30, 90), abs=1)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation(tmp_path, suffix, orientation):
    path, exif = tmp_path / f"a{suffix}", Image.Exif()
    RGB.save(path)
    expected = read_image(path).copy()
    expected.getexif()[ExifTags.Base.Orientation] = exif[ExifTags.Base.Orientation] = orientation
    expected = ImageOps.exif_transpose(expected)
    RGB.save(path, exif=exif)
    assert expected.size == ((80, 64) if orientation < 5 else (64, 80))
    assert image_size(path) == expected.size[::-1]
    with Image.open(path) as opened:
        for source in (path, opened):
            assert_array_equal(read_image(source), expected)


def test_arrays_and_tensors():
    array = np.array(RGB)
    tensor = torch.from_numpy(array).permute(2, 0, 1)
    for source in (array, array / 255, array.astype(np.uint16) * 257, tensor, tensor[None] / 255, tensor.half() / 255):
        assert_array_equal(read_image(source), array)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (np.full((8, 8, 3), 255.0), "must lie in 0..1"),
        (torch.full((3, 8, 8), -2.0), "not be normalised"),
        (np.full((8, 8), np.nan), "must lie in 0..1"),
        (torch.zeros(2, 3, 8, 8), "one picture"),
        (np.zeros((0, 8, 3), np.uint8), "one picture"),
        (np.zeros((8, 8, 3), np.int64), "got int64"),
    ],
)
def test_an_array_that_would_be_misread_is_refused(source, message):
    with pytest.raises(ValueError, match=message):
        read_image(source)


def test_an_image_past_the_pixel_limit_is_refused_unread(tmp_path):
    (tmp_path / "huge.ppm").write_bytes(b"P6 20000 20000 255 ")
    with pytest.raises(InputError, match=r"huge.ppm: .*exceeds limit"):
        read_image(tmp_path / "huge.ppm")


def test_listing_skips_strays(tmp_path):
    (tmp_path / "sub").mkdir()
    for name in ("b10.JPG", "b9.png", "Thumbs.db", "._b9.png", "notes.txt", "sub/c.jpg"):
        (tmp_path / name).touch()
    assert [path.name for path in list_files(tmp_path)] == ["b9.png", "b10.JPG"]
    assert [path.name for path in list_files(tmp_path, recursive=True)] == ["b9.png", "b10.JPG", "c.jpg"]


def test_a_box_covers_exactly_its_pixels():
    expected = np.zeros((20, 30))
    expected[4:9, 3:11] = 255
    assert_array_equal(Region.box(3, 4, 11, 9).draw((20, 30)), expected)


def test_a_region_that_does_not_fit_is_refused():
    with pytest.raises(InputError, match="outside this 30x20 image"):
        Region.box(40, 0, 50, 9).draw((20, 30))
    with pytest.raises(InputError, match="not the shape of this 30x20 image"):
        Region.mask(np.ones((30, 20))).draw((20, 30))
    with pytest.raises(InputError, match="three or more"):
        Region.polygon([(0, 0), (5, 5)])
