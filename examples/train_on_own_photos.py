"""Fine-tune the bundled model on your own annotated photos, and see what that gains.

    python examples/train_on_own_photos.py heads.csv --out runs/mine

`heads.csv` has a row `image,x,y` for each head; COCO and LabelMe files work too. With no file, the example draws a few
made-up photos and trains on those.
"""

import argparse
import csv
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

import crowdops
from crowdops.engine.counter import Counter
from crowdops.engine.evaluate import evaluate
from crowdops.engine.metrics import Metrics
from crowdops.engine.plan import Plan
from crowdops.engine.recipes import SMALL
from crowdops.engine.train import train


def draw_photos(folder: Path, photos: int = 16, side: int = 128) -> Path:
    """Orange helmets seen from above, which the bundled model has never met. Returns their CSV."""
    random = np.random.default_rng(0)
    with (folder / "heads.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["image", "x", "y"])
        for number in range(photos):
            name, image = f"{number}.png", Image.new("RGB", (side, side), "slategrey")
            heads = random.integers(4, side - 4, (3 * number, 2)).tolist()
            for x, y in heads:
                ImageDraw.Draw(image).ellipse((x - 3, y - 3, x + 3, y + 3), "orange", "black")
            image.save(folder / name)
            table.writerows([name, x, y] for x, y in heads or [("", "")])  # No x and y: nobody is in this photo.
    return folder / "heads.csv"


def fine_tune(annotations: Path, out: Path, steps: int, crop: int) -> None:
    recipe = replace(SMALL, steps=steps, rate=5e-4, augmentation=replace(SMALL.augmentation, crop=crop))
    plan = Plan([str(annotations)], recipe, init="spcanet-small", holdout=0.25)
    train(plan, out)

    _, (held_back,) = plan.read_data()
    for name, model in (("before", crowdops.load("spcanet-small")), ("after", crowdops.load(out))):
        error = Metrics.of(evaluate(Counter(model), held_back)).mae
        print(f"{name}: MAE {error:.2f} on {len(held_back)} held-back photos")
    print(f"Count with it: crowdops count PHOTO --model {out}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("annotations", nargs="?", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/own-photos"))
    parser.add_argument("--steps", type=int, default=300)
    args = parser.parse_args()
    if args.annotations:
        fine_tune(args.annotations, args.out, args.steps, SMALL.augmentation.crop)
    else:
        with tempfile.TemporaryDirectory() as folder:
            fine_tune(draw_photos(Path(folder)), args.out, args.steps, crop=96)
