import hashlib
import importlib.util
import shutil
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest


@pytest.fixture
def site(tmp_path, monkeypatch):
    """Serves small archives shaped like the real ones, and returns a way to run the script."""
    file = Path(__file__).parents[2] / "datasets/prepare.py"
    spec = importlib.util.spec_from_file_location("prepare", file)
    script = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)
    served = tmp_path / "site"
    served.mkdir()
    for archives in script.ARCHIVES.values():
        for index, archive in enumerate(archives):
            name = archive.url.rpartition("/")[2]
            top = {"VOC2007": "VOCdevkit/VOC2007", "coco": "."}.get(archive.folder, "annotations")
            for wanted in archive.wanted:
                inner = wanted if wanted.endswith(".json") else f"{wanted}/{index}"
                path = tmp_path / name / top / inner
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(name)
            kind = {"zip": "zip", "tar": "tar", "tgz": "gztar"}[name[-3:]]
            shutil.move(shutil.make_archive(served / "x", kind, tmp_path / name), served / name)
            md5 = hashlib.md5((served / name).read_bytes()).hexdigest()
            archives[index] = archive._replace(md5=md5)

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=served))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    options = [
        "--root",
        str(tmp_path / "root"),
        "--mirror",
        f"http://127.0.0.1:{server.server_port}",
    ]
    yield lambda *names: script.main([*names, *options])
    server.shutdown()
    server.server_close()


def files(root):
    return {x.relative_to(root).as_posix() for x in root.rglob("[!.]*") if x.is_file()}


def test_layout_and_second_run(site, tmp_path):
    site("voc_2007", "coco_2017", "coco_2014")
    splits = "train2017", "val2017", "train2014", "minival2014", "valminusminival2014"
    expected = {
        *(f"VOC2007/{x}/{i}" for x in ("Annotations", "ImageSets", "JPEGImages") for i in (0, 1)),
        *(f"coco/annotations/instances_{split}.json" for split in splits),
        *("coco/val2017/1", "coco/train2017/2", "coco/val2014/2", "coco/train2014/3"),
    }
    assert files(tmp_path / "root") == expected
    shutil.rmtree(tmp_path / "site")
    site("voc_2007")
    assert files(tmp_path / "root") == expected


def test_a_damaged_archive_is_not_unpacked_and_is_fetched_again(site, tmp_path):
    archive = tmp_path / "site/VOCtrainval_06-Nov-2007.tar"
    whole = archive.read_bytes()
    archive.write_bytes(whole[:-512])
    with pytest.raises(SystemExit, match=r"VOCtrainval_06-Nov-2007\.tar does not have the MD5"):
        site("voc_2007")
    assert not (tmp_path / "root/VOC2007").exists()
    archive.write_bytes(whole)
    site("voc_2007")
    assert (tmp_path / "root/VOC2007/JPEGImages/0").is_file()


def test_a_missing_archive_is_named(site, tmp_path):
    (tmp_path / "site/val2017.zip").unlink()
    with pytest.raises(SystemExit, match=r"val2017\.zip: HTTP Error 404"):
        site("coco_2017")
