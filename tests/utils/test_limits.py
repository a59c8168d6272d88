import struct
import zipfile
import zlib

import pytest

from ilod import InputError
from ilod.checkpoint.weights import read_checkpoint
from ilod.config.yaml_files import read_yaml
from ilod.data import load_dataset, read_image
from ilod.utils import limits

ALIASES = "a0: &a0 {x: 1}\n" + "".join(
    f"a{i}: &a{i} {{<<: [{', '.join([f'*a{i - 1}'] * 9)}]}}\n" for i in range(1, 12)
)


@pytest.mark.parametrize("read", [read_yaml, load_dataset])
@pytest.mark.parametrize(
    "text",
    [ALIASES, "a: &a [*a]", "a: " + "[" * 50 + "]" * 50, "a: " + "[" * 3000, "#" * (2**20 + 1)],
    ids=["aliases", "cycle", "deep", "deeper", "large"],
)
def test_yaml_past_the_limits_is_refused(tmp_path, read, text):
    (path := tmp_path / "data.yaml").write_text(f"names: [a]\n{text}")
    with pytest.raises(InputError, match=r"data\.yaml.*(nests|limit|recursion)"):
        read(path)


def test_a_config_that_is_its_own_base_is_refused(tmp_path):
    (path := tmp_path / "loop.yaml").write_text("_BASE_: loop.yaml")
    with pytest.raises(InputError, match="its own _BASE_"):
        read_yaml(path)


def test_a_huge_file_is_refused_unread(tmp_path):
    with (tmp_path / "annotations.json").open("wb") as file:
        file.truncate(limits.MAX_BYTES["annotations"] + 1)  # Sparse: it takes no space.
    with pytest.raises(InputError, match="the limit for annotations is 4096 MB"):
        load_dataset(tmp_path / "annotations.json")


def test_a_checkpoint_is_judged_by_its_unpacked_size(tmp_path, monkeypatch):
    monkeypatch.setitem(limits.MAX_BYTES, "weights", 2**20)
    with zipfile.ZipFile(tmp_path / "model.pth", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("archive/data/0", bytes(2**21))
    with pytest.raises(InputError, match=r"holds 2\.0 MB"):
        read_checkpoint(str(tmp_path / "model.pth"))


@pytest.mark.filterwarnings("ignore:Image size")
@pytest.mark.parametrize("side", [13_000, 60_000])
def test_a_huge_image_is_refused_from_its_header(tmp_path, side):
    def chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    header = chunk(b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0))
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT"))
    with pytest.raises(InputError, match=r"a\.png.*pixels"):
        read_image(tmp_path / "a.png")


@pytest.mark.parametrize(
    "entities",
    [
        '<!ENTITY e9 SYSTEM "secret.txt">',
        '<!ENTITY e0 "x">'
        + "".join(f'<!ENTITY e{i} "{f"&e{i - 1};" * 10}">' for i in range(1, 10)),
    ],
    ids=["external", "expanding"],
)
def test_xml_entities_are_not_expanded(tmp_path, entities):
    (tmp_path / "secret.txt").write_text("secret")
    body = "<annotation><object><name>&e9;</name></object></annotation>"
    (tmp_path / "a.xml").write_text(f"<!DOCTYPE annotation [{entities}]>{body}")
    with pytest.raises(InputError, match=r"a\.xml: malformed"):
        load_dataset(tmp_path)
