"""Writes a `.npz` file without holding its vectors. See docs/export.md."""

import shutil
import tempfile
import zipfile
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from torch import Tensor

from tern.data.embeddings import TOKEN_OF
from tern.index.gallery import Entries
from tern.io.files import replacing_file

_DTYPE = np.dtype("<f4")


class NpzWriter:
    """An array's header gives its length, so rows wait in nameless files. Closing `stack` puts the file in place."""

    def __init__(self, out: Path, settings: dict[str, Any], tokens: bool, stack: ExitStack) -> None:
        self.out, self.settings, self.tokens, self.stack = out, settings, tokens, stack
        self.draft = stack.enter_context(replacing_file(out))
        self.lists: dict[str, list[Any]] = defaultdict(list)
        self.matrices: dict[str, tuple[IO[bytes], int]] = {}  # each with its width

    def add(self, kind: str, entries: Entries) -> None:
        self.lists[f"{kind}_ids"] += [item.id for item in entries.items]
        self._append(f"{kind}s", entries.encoding.vectors)
        if self.tokens and (tokens := entries.encoding.tokens):
            self.lists[f"{TOKEN_OF[kind]}_counts"] += tokens.lengths.tolist()
            self._append(f"{TOKEN_OF[kind]}s", tokens.values)

    def finish(self) -> list[Path]:
        with zipfile.ZipFile(self.draft, "w") as archive:
            for name, (rows, width) in self.matrices.items():
                shape = (rows.tell() // (width * _DTYPE.itemsize), width)
                with rows, archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    npy.write_array_header_1_0(member, {"descr": _DTYPE.str, "fortran_order": False, "shape": shape})
                    rows.seek(0)
                    shutil.copyfileobj(rows, member)
            for name, values in (self.settings | self.lists).items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    npy.write_array(member, np.array(values), allow_pickle=False)
        return [self.out]

    def _append(self, name: str, rows: Tensor) -> None:
        """`rows` is [rows, width]."""
        if name not in self.matrices:
            file = tempfile.TemporaryFile(dir=self.out.parent)  # noqa: SIM115
            self.matrices[name] = self.stack.enter_context(file), rows.shape[1]
        self.matrices[name][0].write(rows.numpy().astype(_DTYPE, copy=False).tobytes())
