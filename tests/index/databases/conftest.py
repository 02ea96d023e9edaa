import json
from types import SimpleNamespace

import pytest
import torch

import tern
from tern.data.captions import read_captions
from tern.data.scenes import draw_scenes
from tern.data.store import Store
from tern.data.store_writer import write_store
from tern.models.saving import describe_model, save_weights
from tern.preparation import PhotoSource
from tests.support import tiny_model

BRANDS = ["acme", "Acme", "apex", "Étoile", "x' OR 1=1 --", None]


@pytest.fixture(scope="session")
def catalogue(siglip, text_model, tmp_path_factory):
    """130 photos with fields, more than TERAN shortlists. `indexes` and `runs` have the keys "tern" and "teran"."""
    folder = tmp_path_factory.mktemp("catalogue")
    photos = folder / "photos"
    draw_scenes(photos, {"val": 110, "test": 20})
    rows = [json.loads(line) for line in (photos / "metadata.jsonl").read_text().splitlines()]
    for number, row in enumerate(rows):
        row["caption"] = row["caption"][:1]
        row |= {"brand": BRANDS[number % 6], "sku": f"s{number // 3}", "cost": number % 7 + 0.5}
        row |= {"price": None if number % 11 == 0 else number, "in_stock": number % 4 != 0}
        row |= {"added": f"2024-{1 + number % 12:02}-{1 + number % 2:02}", "tags": ["sale", "new", "eco"][number % 4 :]}
    (photos / "metadata.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    collection = read_captions(photos)
    write_store(collection, PhotoSource(collection, str(siglip), torch.device("cpu")), folder / "store")

    made = SimpleNamespace(photos=photos, store=folder / "store", runs={}, indexes={})
    for name, pooling in (("tern", "cls"), ("teran", "MrSw")):
        made.runs[name], made.indexes[name] = folder / f"{name}-run", folder / f"{name}-index"
        model = tiny_model(text_model, pooling, features=Store(made.store).spec)
        describe_model(made.runs[name], model, {})
        save_weights(made.runs[name], model)
        tern.Index.build(made.store, made.indexes[name], model=made.runs[name], text_fields=[])
    return made


@pytest.fixture(params=[pytest.param("postgres", marks=pytest.mark.slow), "qdrant"])
def database(request):
    """An empty database of each kind, with its `url`, `stop()` and `start()`."""
    server = request.getfixturevalue(request.param)
    url = request.getfixturevalue("postgres_url") if request.param == "postgres" else server.url
    return SimpleNamespace(url=url, stop=server.stop, start=server.start)
