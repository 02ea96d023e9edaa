"""A small shop, whose photos have fields of every kind, captions and objects."""

import csv
import json

from tern.data.scenes import draw_scenes

SHOP_SIZE = 110  # more than are reranked
LONG_NAME = "summer/by the sea/IMG_20240817_a_very_long_name_that_no_phone_has_room_for_0000.jpg"
BRANDS = ["acme", "apex", "<b>a|b=c\\d"]
PERSON_LEFT = [("person", 20), ("car", 130)]
OBJECTS = [PERSON_LEFT, [("car", 20), ("person", 130)], [("person", 20), ("person", 130)], [("dog", 20)], []]


def shop_row(number):
    return {
        "image": LONG_NAME if number == 0 else f"{number:04}.jpg",
        "caption": f"<b>boat</b> {'x' * (number % 9)}",
        "brand": BRANDS[number % 3],
        "price": number + 0.5,
        "added": f"2024-{number % 12 + 1:02}-15",
        "in stock": str(number % 2 == 0).lower(),
        "sku": f"sku-{number}",
    }


def write_shop(folder):
    """Photos, a table of their captions and fields, and true boxes that take turns among `OBJECTS`."""
    draw_scenes(folder / "photos", {"test": SHOP_SIZE})
    (folder / "photos" / LONG_NAME).parent.mkdir(parents=True)
    (folder / "photos" / "0000.jpg").rename(folder / "photos" / LONG_NAME)
    rows = [shop_row(number) for number in range(SHOP_SIZE)]
    with (folder / "shop.csv").open("w", newline="") as file:
        csv.writer(file).writerows([rows[0].keys(), *(row.values() for row in rows)])
    boxes = {
        "categories": [{"id": name, "name": name} for name in ("person", "car", "dog")],
        "images": [{"id": n, "file_name": row["image"], "width": 224, "height": 224} for n, row in enumerate(rows)],
        "annotations": [
            {"image_id": n, "category_id": name, "bbox": [x, 60 + x / 10, 80, 110]}
            for n in range(SHOP_SIZE)
            for name, x in OBJECTS[n % len(OBJECTS)]
        ],
    }
    (folder / "boxes.json").write_text(json.dumps(boxes))
