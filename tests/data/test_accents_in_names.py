"""macOS writes an accent as a separate character (NFD), and a keyboard types it as one with its letter (NFC)."""

import pytest
from PIL import Image

from tern import Index
from tern.data.captions import CatalogueTable, read_captions

TYPED, ON_A_MAC = "Z\u00fcrich", "Zu\u0308rich"


@pytest.mark.parametrize(("one", "other"), [(TYPED, ON_A_MAC), (ON_A_MAC, TYPED)])
def test_sidecars_and_catalogues_match_either_form(tmp_path, one, other):
    (tmp_path / f"{one}.jpg").touch()
    (tmp_path / f"{other}.txt").write_text("A lake")
    assert read_captions(tmp_path).captions == ["A lake"]

    (tmp_path / "pairs.csv").write_text(f"query,sku\nlake,{one}\ntown,{other}\n", "utf-8")
    (tmp_path / "items.csv").write_text(f"sku,image\n{other},{one}.jpg\n", "utf-8")
    (image,) = read_captions(tmp_path / "pairs.csv", catalogue=CatalogueTable(tmp_path / "items.csv")).images
    assert image.captions == ("lake", "town")


def test_a_typed_id_finds_changes_and_deletes_its_photo(siglip, tmp_path):
    stored, typed = f"{ON_A_MAC}/caf\u00e9.png", f"{TYPED}/caf\u00e9.png"
    (tmp_path / "photos" / ON_A_MAC).mkdir(parents=True)
    for name, colour in ((stored, "red"), ("other.png", "blue")):
        Image.new("RGB", (32, 32), colour).save(tmp_path / "photos" / name)
    index = Index.build(tmp_path / "photos", tmp_path / "index", model=siglip)
    assert index.get(typed).id == stored
    assert [hit.id for hit in index.search(like=typed)] == ["other.png"]
    assert [hit.id for hit in index.search("a lake", where=f"folder={TYPED}")] == [stored]

    index.update([typed], fields={"stars": 5})
    assert index.get(stored).fields["stars"] == 5
    assert index.add([Image.new("RGB", (32, 32))], ids=[typed]) == [stored]
    index.delete([typed])
    assert [hit.id for hit in Index.build(tmp_path / "photos", tmp_path / "index").search("a lake")] == ["other.png"]
