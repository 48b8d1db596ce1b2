"""COCO JSON. An annotation's mark is its one keypoint, or else the centre of its box."""

from pathlib import Path
from typing import Any

from crowdops.data.errors import InputError, reading
from crowdops.data.own.marks import Marked


def read_coco(document: dict[str, Any], path: Path) -> list[Marked]:
    with reading(path, "COCO file"):
        labels = {str(category["id"]): str(category["name"]) for category in document.get("categories") or ()}
        photos: dict[str, Marked] = {}
        for image in document["images"]:
            if str(image["id"]) in photos:
                raise ValueError(f"two images have the id {image['id']}")
            size = (int(image["height"]), int(image["width"])) if image.get("height") and image.get("width") else None
            photos[str(image["id"])] = Marked(str(image["file_name"]), path, size=size)
        for annotation in document["annotations"]:
            name = f"annotation {annotation.get('id', '')}".strip()
            if str(annotation["image_id"]) not in photos:
                raise ValueError(f"{name} is for the image {annotation['image_id']}, which is not listed")
            if int(annotation.get("iscrowd") or 0):
                raise InputError(f"{path}: {name} marks a whole crowd (iscrowd); counting needs a mark for each person")
            category = str(annotation.get("category_id", ""))
            photos[str(annotation["image_id"])].marks.append((*_position(annotation), labels.get(category, category)))
    return list(photos.values())


def _position(annotation: dict[str, Any]) -> tuple[float, float]:
    keypoints = annotation.get("keypoints") or []
    if len(keypoints) == 3 and float(keypoints[2]) > 0:
        return float(keypoints[0]), float(keypoints[1])
    left, top, width, height = map(float, annotation["bbox"])
    return left + width / 2, top + height / 2
