import logging
import tarfile
from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"
REFERENCE = Path(__file__).parent / "reference"


@pytest.fixture(autouse=True)
def own_feature_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))


@pytest.fixture(autouse=True)
def no_hidden_fallback(request):
    """A broken fast kernel would pass every test, since its plain form takes over."""
    handler, logged = logging.Handler(), []
    handler.emit = lambda record: logged.append(record.getMessage())
    logging.getLogger("ilod.modeling.kernels").addHandler(handler)
    yield
    logging.getLogger("ilod.modeling.kernels").removeHandler(handler)
    assert request.node.get_closest_marker("expects_fallback") or logged == []


@pytest.fixture(scope="session")
def reference():
    """Gives the path of a file in tests/reference."""
    return REFERENCE.joinpath


@pytest.fixture(scope="session")
def shared():
    """Gives the path of real data or weights, which are kept outside the repository."""

    def find(name):
        if not (SHARED / name).exists():
            pytest.skip(f"needs ../shared/{name}")
        return SHARED / name

    return find


@pytest.fixture(scope="session")
def unpacked(shared, tmp_path_factory):
    """The folder of one of the reference datasets, unpacked once. "messy" is always there."""
    root = tmp_path_factory.mktemp("unpacked")

    def unpack(name):
        if not (root / name).exists():
            path = REFERENCE / f"{name}.tar.gz"
            with tarfile.open(path if path.exists() else shared(f"data/{path.name}")) as archive:
                archive.extractall(root, filter="data")
        return root / name

    return unpack


@pytest.fixture(scope="session")
def synthetic_coco(tmp_path_factory):
    """A folder with a drawn coco/{train2017,val2017,annotations}. Tests must not change it."""
    from drawn_coco import draw_coco

    root = tmp_path_factory.mktemp("synthetic_coco")
    draw_coco(root)
    return root


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """A drawn dataset in VOC's layout, with five classes."""
    from ilod.commands.demo.scenes import draw_scenes

    root = tmp_path_factory.mktemp("data") / "scenes"
    draw_scenes(root, {"trainval": 16, "test": 6})
    return root


@pytest.fixture
def ilod_command(capsys):
    """Run `ilod` with some arguments, and return its standard output and standard error."""
    from ilod.cli.main import main

    def run(*arguments):
        capsys.readouterr()
        main(list(map(str, arguments)))
        return capsys.readouterr()

    return run


@pytest.fixture
def stock_model(tmp_path):
    """The arguments that name a stock checkpoint of three of the drawn classes."""
    import tiny
    from ilod.config.components import without_unused_keys

    folder = tmp_path / "stock"
    folder.mkdir()
    cfg = tiny.config(values={"MODEL.META_ARCHITECTURE": "GeneralizedRCNN"})
    weights = tiny.checkpoint(folder, cfg)
    (folder / "model.yaml").write_text(without_unused_keys(cfg).dump())
    (folder / "names.txt").write_text("Circle\nSQUARE\nmoon\n")
    return [weights, "--config", folder / "model.yaml", "--class-names", folder / "names.txt"]
