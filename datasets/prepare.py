#!/usr/bin/env python
"""Download, verify and lay out VOC 2007 or COCO. Running it again does only what is left."""

import argparse
import os
import shutil
import sys
from http.client import HTTPException
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import NamedTuple

from torchvision.datasets.utils import download_url

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from ilod.cli.guard import plain_errors
from ilod.errors import InputError


class Archive(NamedTuple):
    """A file to download, and where its content goes."""

    url: str
    md5: str
    folder: str  # Under the root.
    wanted: tuple[str, ...]  # The files and folders of the archive that go there, by name.


_VOC = "https://thor.robots.ox.ac.uk/pascal/VOC/voc2007"
_COCO = "http://images.cocodataset.org"


def _voc(name: str, md5: str) -> Archive:
    return Archive(f"{_VOC}/{name}", md5, "VOC2007", ("Annotations", "ImageSets", "JPEGImages"))


def _images(split: str, md5: str) -> Archive:
    return Archive(f"{_COCO}/zips/{split}.zip", md5, "coco", (split,))


def _labels(url: str, md5: str, *splits: str) -> Archive:
    return Archive(url, md5, "coco/annotations", tuple(f"instances_{x}.json" for x in splits))


ARCHIVES = {
    "voc_2007": [
        _voc("VOCtrainval_06-Nov-2007.tar", "c52e279531787c972589f7e41ab4ae64"),
        _voc("VOCtest_06-Nov-2007.tar", "b6e924de25625d8de591ea690078ad9f"),
    ],
    "coco_2017": [
        _labels(
            f"{_COCO}/annotations/annotations_trainval2017.zip",
            "f4bbac642086de4f52a3fdda2de5fa2c",
            *("train2017", "val2017"),
        ),
        _images("val2017", "442b8da7639aecaf257c1dceb8ba8c80"),
        _images("train2017", "cced6f7f71b7629ddf16f17bbcfab6b2"),
    ],
    "coco_2014": [
        _labels(
            "https://dl.fbaipublicfiles.com/detectron/coco/coco_annotations_minival.tgz",
            "2d2b9d2283adb5e3b8d25eec88e65064",
            *("minival2014", "valminusminival2014"),
        ),
        _labels(
            f"{_COCO}/annotations/annotations_trainval2014.zip",
            "0a379cfc70b0e71301e0f377548639bd",
            "train2014",
        ),
        _images("val2014", "a3d79f5ed8d289b7a7554ce06a5782b3"),
        _images("train2014", "0da8c0bd3d6becc4dcb32757491aca88"),
    ],
}


def prepare(archive: Archive, root: Path, mirror: str | None, keep: bool) -> None:
    """Download, verify and unpack an archive, unless that has been done.

    Args:
        archive: what to fetch.
        root: the folder of all datasets.
        mirror: the URL of a folder to take the archive from, in place of its own.
        keep: whether to keep the archive after unpacking it.
    """
    name = PurePosixPath(archive.url).name
    file, folder = root / "downloads" / name, root / archive.folder
    done = folder / f".{name}.done"
    if done.exists():
        print(f"{name} is already in {folder}")
        return
    url = f"{mirror.rstrip('/')}/{name}" if mirror else archive.url
    print(f"Fetching {name}")
    try:
        download_url(url, file.parent, name, archive.md5)  # Takes a file that is already there.
    except RuntimeError as error:
        raise InputError(
            f"{file} does not have the MD5 sum {archive.md5}, so it was not unpacked. Run this "
            "again to download it anew."
        ) from error
    except (OSError, HTTPException) as error:
        raise InputError(
            f"{url}: {error}. Try again, name a --mirror, or put the file in {file.parent}."
        ) from error
    _unpack(file, archive.wanted, folder)
    done.touch()
    if not keep:
        file.unlink()


def _unpack(file: Path, wanted: tuple[str, ...], folder: Path) -> None:
    """Move the wanted files one by one, since VOC's two archives fill the same folders."""
    with TemporaryDirectory(dir=file.parent) as unpacked:
        shutil.unpack_archive(file, unpacked, filter=None if file.suffix == ".zip" else "data")
        for name in wanted:
            if (top := next(Path(unpacked).rglob(name), None)) is None:
                raise InputError(f"{file} holds no {name}.")
            for path in [path for path in (top, *top.rglob("*")) if path.is_file()]:
                target = folder / path.relative_to(top.parent)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(path, target)


def main(argv: list[str] | None = None) -> None:
    """Prepare the datasets that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__)
    option = parser.add_argument
    option("datasets", nargs="+", choices=ARCHIVES)
    root = os.getenv("DETECTRON2_DATASETS", Path(__file__).parent)
    option("--root", type=Path, default=root, help="default: DETECTRON2_DATASETS, or datasets/")
    option("--mirror", metavar="URL", help="a folder that has the archives under their own names")
    option("--keep", action="store_true", help="keep the archives in ROOT/downloads")
    args = parser.parse_args(argv)
    with plain_errors():
        for dataset in args.datasets:
            for archive in ARCHIVES[dataset]:
                prepare(archive, args.root.expanduser(), args.mirror, args.keep)
            print(f"{dataset} is ready in {args.root}")


if __name__ == "__main__":
    main()
