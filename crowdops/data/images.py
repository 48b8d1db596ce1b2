"""Photos from files and from memory, as 8-bit RGB and the way up that a viewer shows them."""

import os
import re
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps

from crowdops.data.errors import InputError, reading

ImageLike = str | os.PathLike[str] | Image.Image | np.ndarray | torch.Tensor

# HEIC needs a Pillow plugin. It is listed so that such photos are reported as unread, not passed over as strays.
IMAGE_SUFFIXES = frozenset(
    {
        ".avif",
        ".bmp",
        ".gif",
        ".heic",
        ".heif",
        ".jfif",
        ".jpeg",
        ".jpg",
        ".pgm",
        ".png",
        ".ppm",
        ".tif",
        ".tiff",
        ".webp",
    }
)


def is_hidden(name: str) -> bool:
    """Whether a file or folder is one that systems leave behind, such as macOS's `._IMG_1.jpg`."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def natural_order(path: Path) -> list[str | int]:
    """A sort key that puts IMG_2 before IMG_10."""
    parts = re.split(r"([0-9]+)", path.as_posix())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def list_files(folder: Path, suffixes: frozenset[str] = IMAGE_SUFFIXES, recursive: bool = False) -> list[Path]:
    """The files of `folder` with one of `suffixes` in any letter case, in natural order."""

    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename}: {error.strerror}")

    found = []
    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = [name for name in folders if recursive and not is_hidden(name)]
        found += [Path(parent, name) for name in names if not is_hidden(name) and Path(name).suffix.lower() in suffixes]
    return sorted(found, key=natural_order)


def image_size(path: Path) -> tuple[int, int]:
    """The upright (height, width) of an image file, from its header."""
    with reading(path, "image"), Image.open(path) as image:
        # Pillow's TIFF reader reports the upright size by itself.
        turned = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation, 1) in (5, 6, 7, 8)
        return (image.width, image.height) if turned else (image.height, image.width)


def read_image(source: ImageLike) -> Image.Image:
    """Decode `source` to upright RGB.

    Arrays are (H,W) or (H,W,C) and tensors (H,W), (C,H,W) or (1,C,H,W), with 1, 3 or 4 channels in RGB order. They hold
    uint8, uint16 or floats in 0..1.
    """
    if isinstance(source, str | os.PathLike):
        with reading(os.fspath(source), "image"), Image.open(source) as image:
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
            return _to_rgb(image)
    if isinstance(source, Image.Image):
        return _to_rgb(ImageOps.exif_transpose(source))
    if isinstance(source, torch.Tensor):
        return _to_rgb(_from_array(_tensor_to_array(source)))
    if isinstance(source, np.ndarray):
        return _to_rgb(_from_array(source))
    raise TypeError(f"image must be a path, PIL image, array or tensor, got {type(source).__name__}")


def resize(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    """`image` at (height, width) `size`, antialiased. Training and counting both resize through this."""
    return image if image.size == size[::-1] else image.resize(size[::-1], Image.Resampling.BILINEAR)


def _tensor_to_array(tensor: torch.Tensor) -> np.ndarray:
    tensor = tensor.detach().cpu()
    if tensor.dim() == 4 and len(tensor) == 1:
        tensor = tensor[0]
    if tensor.dim() == 3 and len(tensor) in (1, 3, 4):
        tensor = tensor.permute(1, 2, 0)
    return (tensor.float() if tensor.is_floating_point() else tensor).numpy()


def _from_array(array: np.ndarray) -> Image.Image:
    if array.size == 0 or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (1, 3, 4))):
        raise ValueError(f"image must be one picture with 1, 3 or 4 channels, got shape {array.shape}")
    if array.dtype.kind == "f":
        low, high = array.min(), array.max()
        if not (low >= -0.01 and high <= 1.01):
            raise ValueError(f"a float image must lie in 0..1 and not be normalised, got values from {low} to {high}")
        array = np.rint(array.clip(0, 1) * 255).astype(np.uint8)
    elif array.dtype.kind == "u" and array.itemsize == 2:
        array = (array >> 8).astype(np.uint8)
    elif array.dtype != np.uint8:
        raise ValueError(f"image must hold uint8, uint16 or floats in 0..1, got {array.dtype}")
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


def _to_rgb(image: Image.Image) -> Image.Image:
    # Pillow's own conversion clips deep greys at 255, where a viewer scales them.
    if image.mode.startswith("I"):
        image = _from_array(np.asarray(image).clip(0, 65535).astype(np.uint16))
    elif image.mode == "F":
        image = _from_array(np.asarray(image))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
