import struct

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from ilod import InputError
from ilod.data import read_image
from ilod.data.readers.images import image_size

NOISE = np.random.default_rng(0).integers(0, 256, (24, 40, 3), dtype=np.uint8)


def exif(orientation):
    tags = Image.Exif()
    tags[274] = orientation
    return tags


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_is_applied_once(tmp_path, suffix, orientation):
    path = tmp_path / f"a.{suffix}"
    Image.fromarray(NOISE).save(path, exif=exif(orientation))
    with path.open("rb") as file:
        expected = np.asarray(ImageOps.exif_transpose(Image.open(file)))
    pixels = read_image(path)
    assert pixels.shape == ((40, 24, 3) if orientation > 4 else (24, 40, 3))
    assert np.array_equal(pixels, expected)
    assert image_size(path) == (pixels.shape[1], pixels.shape[0])
    assert pixels.flags.writeable and pixels.flags.c_contiguous


def test_same_pixels_as_detectron2(tmp_path):
    from detectron2.data import detection_utils

    for orientation in range(1, 9):
        Image.fromarray(NOISE).save(path := str(tmp_path / "a.jpg"), exif=exif(orientation))
        assert np.array_equal(read_image(path), detection_utils.read_image(path, "RGB"))


@pytest.mark.parametrize(
    ("mode", "colour", "suffix", "expected"),
    [
        ("1", 1, "png", [255] * 3),
        ("L", 90, "jpg", [90] * 3),
        ("LA", (90, 255), "png", [90] * 3),
        ("P", (10, 20, 30), "png", [10, 20, 30]),
        ("RGBA", (10, 20, 30, 255), "png", [10, 20, 30]),
        ("CMYK", (255, 0, 0, 0), "jpg", [0, 255, 255]),
        ("I;16", 257 * 90, "png", [90] * 3),
        ("I;16B", 257 * 90, "tif", [90] * 3),
        ("F", 0.2, "tif", [51] * 3),
    ],
)
def test_modes(tmp_path, mode, colour, suffix, expected):
    Image.new(mode, (8, 8), colour).save(path := tmp_path / f"a.{suffix}")
    pixels = read_image(path)
    assert (pixels.dtype, pixels[0, 0].tolist()) == (np.uint8, expected)


@pytest.mark.parametrize("read", [read_image, image_size])
@pytest.mark.parametrize("suffix", ["jpg", "png"])
@pytest.mark.parametrize("kept", [0, 0.1, 0.8])
def test_cut_off_file_is_named(tmp_path, read, suffix, kept):
    Image.fromarray(NOISE).save(path := tmp_path / f"a.{suffix}")
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    with pytest.raises(InputError, match=rf"a\.{suffix}: "):
        read(path)


def test_broken_exif_and_trailing_bytes_are_harmless(tmp_path):
    Image.fromarray(NOISE).save(path := tmp_path / "a.jpg", exif=b"Exif\0\0nonsense")
    path.write_bytes(path.read_bytes() + b"a phone's video")
    assert (image_size(path), read_image(path).shape) == ((40, 24), (24, 40, 3))


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(("suffix", "options"), [("png", []), ("tif", []), ("tif", [259, 1])])
def test_deep_images_are_scaled_by_the_bits_in_use(tmp_path, bits, channels, suffix, options):
    values = (NOISE[..., :channels] * ((2**bits - 1) / 255)).round().astype(np.uint16)
    cv2.imwrite(path := str(tmp_path / f"a.{suffix}"), values[..., ::-1], options)
    assert (read_image(path) == NOISE[..., :channels]).all()


def test_a_packed_12_bit_tiff_is_scaled_by_its_stated_depth(tmp_path):
    tags = {256: 2, 257: 1, 258: 12, 259: 1, 262: 1, 273: 8, 277: 1, 278: 1, 279: 3}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    pixels = bytes.fromhex("000 333 00".replace(" ", ""))
    (tmp_path / "a.tif").write_bytes(b"II*\0\x0c\0\0\0" + pixels + b"\x09\0" + entries + bytes(4))
    assert read_image(tmp_path / "a.tif")[0, :, 0].tolist() == [0, 51]
