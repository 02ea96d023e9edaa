"""Make spaCy's English model available to SPICE, in the environment of the Python that runs this.

Does nothing if the model is installed. Otherwise it tries the hub, and then conda-forge's package.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from importlib import invalidate_caches
from pathlib import Path

from tern.language.spacy_model import DEFAULT_MODEL, ParserUnavailable, find_spacy_model


def install_from_conda_forge(conda: str) -> None:
    """Copy the package, which is data and one Python file, into this environment."""
    with tempfile.TemporaryDirectory() as scratch:
        packages = Path(scratch, "packages")
        options = ["--yes", "--quiet", "--no-deps", "--download-only", "--prefix", f"{scratch}/unused"]
        channel = ["--override-channels", "--channel", "conda-forge"]
        subprocess.run(
            [conda, "create", *options, *channel, f"spacy-model-{DEFAULT_MODEL}"],
            env=os.environ | {"CONDA_PKGS_DIRS": str(packages)},
            stdout=sys.stderr,
            check=True,
        )
        for folder in packages.glob(f"**/site-packages/{DEFAULT_MODEL}*"):
            shutil.copytree(folder, Path(sysconfig.get_path("purelib"), folder.name), dirs_exist_ok=True)
    invalidate_caches()


def load_model() -> str:
    model = find_spacy_model()
    model.load()
    return model.name


def ensure_model() -> str:
    try:
        return load_model()
    except ParserUnavailable:
        conda = shutil.which("micromamba") or shutil.which("conda")
        if conda is None:
            raise
    print(f"Fetching {DEFAULT_MODEL} from conda-forge with {conda}.", file=sys.stderr)
    install_from_conda_forge(conda)
    return load_model()


if __name__ == "__main__":
    try:
        print(f"SPICE parses with {ensure_model()}.")
    except (ParserUnavailable, subprocess.CalledProcessError, OSError) as error:
        sys.exit(f"No spaCy model was installed: {error}")
