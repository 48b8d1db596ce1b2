"""Small made-up photos, annotations and videos."""

import numpy as np
from PIL import Image, ImageDraw
from scipy.io import savemat


def crowd(size=(64, 80), heads=5, seed=0):
    """Bright dots on dark noise, and their (x, y)."""
    random = np.random.default_rng(seed)
    points = random.uniform(2, np.array(size[::-1]) - 2, (heads, 2)).round(2)
    image = Image.fromarray(random.integers(0, 40, (*size, 3), dtype=np.uint8))
    for x, y in points:
        ImageDraw.Draw(image).ellipse((x - 2.5, y - 2.5, x + 1.5, y + 1.5), fill="white")
    return image, points


def write_photo(path, **options):
    image, points = crowd(**options)
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)
    return points


def write_mat(path, **variables):
    path.parent.mkdir(parents=True, exist_ok=True)
    savemat(path, variables)


def cells(*values):
    array = np.empty((1, len(values)), dtype=object)
    array[0] = values
    return array


def write_shanghaitech(root, train=6, test=3, labels="ground-truth", first_seed=0):
    """Photo n holds 2(n - 1) heads. Returns each split's points."""
    points = {"train": [], "test": []}
    for split, photos in (("train", train), ("test", test)):
        for n in range(1, photos + 1):
            folder, seed = root / f"{split}_data", first_seed + n + 1000 * (split == "test")
            heads = write_photo(folder / "images" / f"IMG_{n}.jpg", heads=2 * (n - 1), seed=seed)
            info = cells({"location": heads, "number": np.uint8(len(heads))})
            write_mat(folder / labels / f"GT_IMG_{n}.mat", image_info=info)
            points[split].append(heads)
    return points


def write_ucf_cc_50(root, photos=10):
    for n in range(1, photos + 1):
        write_mat(root / f"{n}_ann.mat", annPoints=write_photo(root / f"{n}.jpg", heads=n, seed=n))


def write_video(path, images, rate=10, **options):
    import av

    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream("mpeg4", rate, options={"qscale": "2"})
        stream.codec_context.width, stream.codec_context.height = images[0].size
        for image in images:
            container.mux(stream.encode(av.VideoFrame.from_image(image)))
        container.mux(stream.encode())
