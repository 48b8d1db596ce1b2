"""LabelMe JSON, one file for each photo. A shape's mark is its point or its centre."""

from pathlib import Path
from typing import Any

from crowdops.data.errors import reading
from crowdops.data.own.marks import Marked
from crowdops.data.sample import as_points


def read_labelme(document: dict[str, Any], path: Path) -> Marked:
    with reading(path, "LabelMe file"):
        height, width = document.get("imageHeight"), document.get("imageWidth")
        size = (int(height), int(width)) if height and width else None
        photo = Marked(document.get("imagePath") or path.stem, path, size=size)
        for shape in document["shapes"]:
            points, kind = as_points(shape["points"]), shape.get("shape_type") or "polygon"
            if len(points) == 0:
                raise ValueError(f"a {kind} has no points")
            if kind == "circle":  # Its centre, then a point on its rim.
                points = points[:1]
            elif kind not in ("point", "points"):
                points = (points.min(0, keepdims=True) + points.max(0, keepdims=True)) / 2
            photo.marks += [(x, y, str(shape.get("label") or "")) for x, y in points.tolist()]
    return photo
