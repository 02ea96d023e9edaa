import pytest


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TERN_WORKERS", "0")


@pytest.fixture
def export(tern, siglip):
    """Exports a source to `out/`, and returns the log."""

    def run(source, *options, status=0):
        return tern("export", source, "--model", siglip, "--out", "out/", *options, status=status).err

    return run
