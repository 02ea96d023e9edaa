"""`tern export`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from tern.cli.options import (
    Devices,
    Run,
    Split,
    TrustCode,
)
from tern.errors import check_choice


def export(
    store: Path,
    model: Run,
    out: Annotated[Path, Option(metavar="FILE.npz")],
    split: Split = "test",
    devices: Devices = None,
    trust_code: TrustCode = False,
) -> None:
    """Write a split's image and caption vectors."""
    from tern.data.store import STORE
    from tern.io.files import check_suffix
    from tern.models.run import find_model

    check_suffix(out, ".npz")
    check_choice("split", split, ("train", "val", "test", "all"))
    STORE.check(store)
    find_model(model)

    from tern.export.embeddings import export_embeddings
    from tern.runtime.launch import on_devices

    with on_devices(devices) as device:
        export_embeddings(store, model, out, split, device, trust_code)
