import shutil
from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch
from PIL import Image

from tern.data.captions import read_photo_folder
from tern.data.scenes import draw_scenes
from tern.data.store import Store
from tern.data.store_writer import write_store
from tern.index.api import Index
from tern.models.saving import describe_model, save_weights
from tern.preparation import PhotoSource
from tests.support import tiny_model
from tests.web.calls import KEY, serving

ODD_IDS = ["été 索引/a b?c=1&d#e%2F+.jpg", "<img src=x onerror=alert(1)>.jpg"]


def build(store, text_model, pooling, folder):
    model = tiny_model(text_model, pooling, features=store.spec)
    describe_model(folder / "run", model, {})
    save_weights(folder / "run", model)
    Index.build(store.folder, folder / "index", model=folder / "run")
    return folder / "index"


@pytest.fixture(scope="session")
def odd_ids():
    return ODD_IDS


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """44 scenes. Two have odd names, and `turned.jpg` is stored on its side: it shows as 120 wide and 200 high."""
    folder = tmp_path_factory.mktemp("web") / "photos"
    draw_scenes(folder, {"test": 44})
    for number, name in enumerate(ODD_IDS):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / f"{number:04}.jpg").rename(folder / name)
    exif = Image.Exif()
    exif[0x0112] = 6
    with Image.open((folder / "0002.jpg").rename(folder / "turned.jpg")) as scene:
        scene.resize((200, 120)).save(folder / "turned.jpg", exif=exif, comment="private")
    return folder


@pytest.fixture(scope="session")
def index(photos, siglip, text_model):
    """A TERAN index of the photos, with a caption for each."""
    collection = read_photo_folder(photos)
    images = (
        replace(image, captions=(f"<b>boat</b> {'x' * (number % 9)}",), caption_ids=(f"{image.id}#0",))
        for number, image in enumerate(collection.images)
    )
    collection, store = replace(collection, images=tuple(images)), photos.with_name("store")
    write_store(collection, PhotoSource(collection, str(siglip), torch.device("cpu")), store)
    return build(Store(store), text_model, "MrSw", photos.parent)


@pytest.fixture(scope="session")
def bare_index(store, text_model, tmp_path_factory):
    """A TERN index of ready features, without photos."""
    return build(store, text_model, "cls", tmp_path_factory.mktemp("bare"))


@pytest.fixture(scope="module")
def client(index):
    with serving(index) as client:
        yield client


@pytest.fixture
def serve():
    """Serves an index on a free port until the test ends, with any `ServerSettings`, and gives a client."""
    with ExitStack() as stack:
        yield lambda index, **settings: stack.enter_context(serving(index, **settings))


@pytest.fixture
def small_index(photos, index, tmp_path):
    """An index without captions, of three photos in `tmp_path / "photos"`, that a test may change."""
    (tmp_path / "photos").mkdir()
    for name in ("0003.jpg", "0004.jpg", "0005.jpg"):
        shutil.copy(photos / name, tmp_path / "photos")
    Index.build(tmp_path / "photos", tmp_path / "index", model=index / "model")
    return tmp_path / "index"


@pytest.fixture
def writable(small_index, serve):
    return serve(small_index, key=KEY, writable=True)
