import tarfile
from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"


@pytest.fixture(scope="session")
def shared():
    """The path of a reference file that is kept outside the repository."""

    def find(name):
        if not (SHARED / name).exists():
            pytest.skip(f"needs ../shared/{name}")
        return SHARED / name

    return find


@pytest.fixture(scope="session")
def unpacked(shared, tmp_path_factory):
    """The folder of one of the reference data sets, unpacked once."""
    root = tmp_path_factory.mktemp("unpacked")

    def unpack(name):
        if not (root / name).exists():
            with tarfile.open(shared(f"data/{name}.tar.gz")) as archive:
                archive.extractall(root, filter="data")
        return root / name

    return unpack


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """A drawn data set in VOC's layout, with five classes."""
    from ilod.demo.scenes import draw_scenes

    root = tmp_path_factory.mktemp("data") / "scenes"
    draw_scenes(root, {"trainval": 16, "test": 6})
    return root
