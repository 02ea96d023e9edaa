"""Decodes photos at the size that a network needs, in this process or in a worker process.

A worker is a new Python that runs `serve`, and imports no more than Pillow and NumPy. Unlike one of
`multiprocessing`, it neither forks a program that has threads nor runs the user's script again.
"""

import hashlib
import io
import os
import pickle
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

from PIL import Image, ImageFile

from tern.errors import TernError
from tern.io.packed import file_on_disk, open_bytes
from tern.io.photos import Photo, decode_photo, open_photo, reporting_damage

# JPEG's own scaling is coarse, so a good filter is left the last step.
_OVERSAMPLING = 1.5
_SMALL_SIDE = 320  # scaling so small a photo down would save nothing


class DecoderCrashed(TernError):
    """A worker ended while it decoded a photo, which need not be the photo's fault."""


class InputSize(NamedTuple):
    """A network's input resolution. With `squeeze`, it resizes a photo to this by that filter, whatever its shape."""

    width: int
    height: int
    squeeze: Image.Resampling | None = None
    reducing_gap: int = 1  # `fit` leaves a photo's shorter side at least this many times `short_side`

    @property
    def short_side(self) -> int:
        """The least that a photo's shorter side should have before it is resized."""
        return max(round(_OVERSAMPLING * max(self.width, self.height)), _SMALL_SIDE)

    def fit(self, photo: Image.Image) -> Image.Image:
        """Scale a large photo down, so that little is left to send and to preprocess."""
        if self.squeeze is not None and min(photo.size) >= self.short_side:
            return photo.resize((self.width, self.height), self.squeeze)
        factor = min(photo.size) // (self.reducing_gap * self.short_side)
        return photo.reduce(factor) if factor > 1 else photo


class PhotoFile(NamedTuple):
    """A photo that is yet to be decoded."""

    name: object  # for messages
    content: Path | bytes

    def open(self) -> io.BufferedReader | io.BytesIO:
        return self.content.open("rb") if isinstance(self.content, Path) else io.BytesIO(self.content)


class DecodedPhoto(NamedTuple):
    """One photo, scaled for each network that will see it."""

    size: tuple[int, int]  # the upright photo's width and height, at the scale at which it was decoded
    images: list[Image.Image]  # one for each size that was asked for
    sha256: str | None = None  # of its file


def fetch(photo: Photo) -> PhotoFile | Image.Image:
    """The step before `decode`, for one thread alone: a container is read in order, and a Pillow image has no lock."""
    if isinstance(photo, bytes | bytearray | memoryview):
        return PhotoFile("The data", bytes(photo))
    if not isinstance(photo, str | os.PathLike):
        return open_photo(photo)
    path = Path(os.fsdecode(photo))
    with reporting_damage(path):
        if file_on_disk(path) == path:
            return PhotoFile(path, path)
        with open_bytes(path) as stream:
            return PhotoFile(path, stream.read())


def decode(photo: PhotoFile | Image.Image, sizes: Sequence[InputSize | None], hashed: bool = False) -> DecodedPhoto:
    """Decode once, and fit the photo to each of `sizes`. None asks for all its pixels, and `hashed` for its SHA-256."""
    sha256 = None
    if isinstance(photo, PhotoFile):
        # With no sizes, the photo is only checked for damage, for which the smallest scale will do.
        short_side = max((size.short_side for size in sizes if size), default=1) if all(sizes) else None
        with reporting_damage(photo.name), photo.open() as stream:
            photo = decode_photo(stream, short_side=short_side)
            if hashed:
                stream.seek(0)
                sha256 = hashlib.file_digest(stream, "sha256").hexdigest()
    return DecodedPhoto(photo.size, [size.fit(photo) if size else photo for size in sizes], sha256)


class PhotoWorker:
    """A process that runs `decode`, for one thread. It starts when it is first needed, and ends with its parent."""

    def __init__(self) -> None:
        self._process: subprocess.Popen | None = None

    def decode(self, photo: PhotoFile, sizes: Sequence[InputSize | None], hashed: bool) -> DecodedPhoto:
        """A photo that crashes its decoder is reported like any other unreadable one."""
        process = self._process or self._start()
        try:
            response = _ask(process, (photo, sizes, hashed))
        except (EOFError, OSError, pickle.UnpicklingError):
            self.close()
            message = f"{photo.name} is not a readable photo (its decoder crashed, or was killed)."
            raise DecoderCrashed(message) from None
        if isinstance(response, TernError):
            raise response
        return cast(DecodedPhoto, response)

    def close(self) -> None:
        process = self._process
        self._process = None
        if process:
            with suppress(OSError), process:  # which closes the pipes, and waits
                process.kill()

    def _start(self) -> subprocess.Popen:
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
        command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"]
        try:  # in a group of its own, so that Ctrl-C reaches only the parent
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, process_group=0
            )
            _ask(self._process, (Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES))
        except (EOFError, OSError, pickle.UnpicklingError) as error:
            self.close()
            raise ChildProcessError(
                f"Cannot start {sys.executable} to decode photos. Set TERN_WORKERS=0 to do without workers."
            ) from error
        return self._process


def _ask(process: subprocess.Popen, request: object) -> Any:
    _send(cast(IO[bytes], process.stdin), request)
    return pickle.load(cast(IO[bytes], process.stdout))


def _send(stream: IO[bytes], message: object) -> None:
    pickle.dump(message, stream, pickle.HIGHEST_PROTOCOL)
    stream.flush()


def serve() -> None:
    """A worker's main loop. It follows the parent's settings of Pillow, so that both read the same photos."""
    requests = sys.stdin.buffer
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError), os.fdopen(os.dup(1), "wb") as responses:
        os.dup2(2, 1)  # what a decoder prints must not land among the responses
        Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES = pickle.load(requests)
        _send(responses, None)
        while True:
            try:
                _send(responses, decode(*pickle.load(requests)))
            except TernError as error:
                _send(responses, error)
