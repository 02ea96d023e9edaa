"""Photos with a .txt beside each, holding a caption a line."""

from pathlib import Path

from tern.data.captions.builder import CollectionBuilder
from tern.data.captions.splits import split_in_name
from tern.io.photos import find_photos
from tern.io.text import read_lines


def find_sidecars(folder: Path) -> dict[str, Path | None]:
    """Each photo in and below `folder`, with its text file (a.txt or a.jpg.txt) if it has one."""
    sidecars = {}
    for name in find_photos(folder):
        photo = folder / name
        spellings = (photo.with_suffix(".txt"), photo.with_suffix(".TXT"), folder / f"{name}.txt")
        sidecars[name] = next((file for file in spellings if file.is_file()), None)
    return sidecars


def read_sidecars(sidecars: dict[str, Path | None], builder: CollectionBuilder) -> None:
    splits = {name: split_in_name(name.split("/")[0]) if "/" in name else None for name in sidecars}
    # Folders are splits only if all of them are: "train/" beside "boat/" is a kind of vehicle.
    has_splits = all(splits[name] for name, file in sidecars.items() if file) and len(set(splits.values())) > 1
    for name, file in sidecars.items():
        builder.add_image(name, name, split=splits[name] if has_splits else None, file=name)
        if file:
            for caption in [line for line in read_lines(file) if line] or [""]:
                builder.add_caption(str(file), name, caption)
