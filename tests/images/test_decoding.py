"""Pictures as people save them, and those that are refused."""

import io
import struct
import tracemalloc
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from stretto.base.errors import InputError
from stretto.images import decoding, sizes
from stretto.images.decoding import file_url, read_pictures
from stretto.images.sizes import Size
from tests.support.pictures import data_url, drawn, encoded, in_base64

PICTURE = drawn(12, 8)
RED = (200, 30, 40)


def pixels_of(source):
    (picture,) = read_pictures([(source, "it")])
    return picture.resized([picture.size], "nearest")[0].astype(int)


def refusal(*sources):
    with pytest.raises(InputError) as caught:
        read_pictures([(source, "it") for source in sources])
    return str(caught.value)


def png_header(width, height):
    """A PNG that claims this size, and has no pixels."""
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    chunk = struct.pack(">I", 13) + header + struct.pack(">I", zlib.crc32(header))
    return b"\x89PNG\r\n\x1a\n" + chunk + b"\0\0\0\0IDAT"


def test_every_way_to_give_a_picture_gives_its_pixels(tmp_path):
    path = tmp_path / "named.jpg"
    path.write_bytes(encoded(PICTURE))
    text = in_base64(PICTURE)
    wrapped = "\r\n".join(text[at : at + 76] for at in range(0, len(text), 76))
    url_safe = text.replace("+", "-").replace("/", "_").rstrip("=")
    webp = encoded(PICTURE, "WEBP", lossless=True)
    for source in (PICTURE, path, file_url(path), text, wrapped, url_safe, data_url(webp)):
        assert np.array_equal(pixels_of(source), PICTURE)
    assert file_url(path).startswith("data:image/png;base64,")


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, -1), (8, 1)])
def test_a_photo_is_turned_upright_once(format, orientation, turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = pixels_of(encoded(PICTURE, format))
    file = encoded(PICTURE, format, exif=exif.tobytes())
    assert np.array_equal(pixels_of(file), np.rot90(stored, turns))
    opened = Image.open(io.BytesIO(file))
    assert np.array_equal(pixels_of(opened), np.rot90(stored, turns))


def test_damaged_exif_data_leave_the_photo_as_it_is():
    file = encoded(PICTURE, "JPEG", exif=b"Exif\0\0MM\0*\0\0\0\x08\xff\xffrubbish")
    assert np.array_equal(pixels_of(file), pixels_of(encoded(PICTURE, "JPEG")))


@pytest.mark.parametrize(
    ("picture", "format", "colour"),
    [
        (Image.new("L", (8, 8), 90), "JPEG", (90, 90, 90)),
        (Image.new("1", (8, 8), 1), "PNG", (255, 255, 255)),
        (Image.new("I;16", (8, 8), 90 * 257), "PNG", (90, 90, 90)),
        (Image.new("CMYK", (8, 8), (55, 225, 215, 0)), "JPEG", RED),
        (Image.new("RGB", (8, 8), RED), "GIF", RED),
        (Image.new("RGBA", (8, 8), (0, 0, 0, 0)), "PNG", (255, 255, 255)),
        (Image.new("RGBA", (8, 8), (0, 0, 255, 128)), "PNG", (127, 127, 255)),
        (Image.new("LA", (8, 8), (0, 128)), "PNG", (127, 127, 127)),
    ],
)
def test_other_modes_get_the_colours_that_a_viewer_shows(picture, format, colour):
    assert np.abs(pixels_of(encoded(picture, format)) - colour).max() <= 2


@pytest.mark.parametrize(("ink", "paper"), [(0, 255), (255, 0)])
@pytest.mark.parametrize("format", ["PNG", "GIF"])
def test_a_drawing_on_a_transparent_ground_stays_visible(format, ink, paper):
    logo = Image.new("RGBA", (8, 8), (ink, ink, ink, 0))
    logo.putpixel((2, 1), (ink, ink, ink, 255))
    pixels = pixels_of(encoded(logo, format))
    assert (pixels[1, 2].tolist(), pixels[0, 0].tolist()) == ([ink] * 3, [paper] * 3)


def test_an_animation_is_its_first_frame():
    later = [Image.new("RGB", (8, 8), "blue")]
    file = encoded(Image.new("RGB", (8, 8), RED), "GIF", save_all=True, append_images=later)
    assert pixels_of(file)[0, 0].tolist() == list(RED)


def test_a_pil_image_may_change_after_the_call():
    image = PICTURE.copy()
    (before,) = read_pictures([(image, "it")])
    image.putpixel((0, 0), RED)
    assert read_pictures([(image, "it")])[0].digest != before.digest
    assert np.array_equal(before.resized([before.size], "nearest")[0], PICTURE)


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "GIF"])
def test_a_cut_file_is_refused(format):
    file = encoded(drawn(64, 64), format)
    assert "damaged" in refusal(file[: len(file) * 2 // 3])


@given(st.sampled_from(["PNG", "JPEG", "WEBP", "GIF"]), st.integers(0, 999), st.binary(max_size=4))
def test_any_damage_gives_pixels_or_a_refusal(format, place, junk):
    file = encoded(PICTURE, format)
    place %= len(file)
    try:
        pixels = pixels_of(file[:place] + junk + file[place + len(junk) :])
    except InputError as error:
        assert str(error).startswith("it ")
    else:
        assert pixels.shape[2] == 3


def test_text_names_no_file_and_no_url(tmp_path):
    path = tmp_path / "secret.png"
    path.write_bytes(encoded(PICTURE))
    for text in (str(path), path.as_uri(), "https://pictures.invalid/cat.png"):
        assert "fetches no URL and opens no path" in refusal(text)
    assert "not valid base64" in refusal("data:image/png;base64,é")
    assert "not a PNG, JPEG, WebP or GIF" in refusal(encoded(PICTURE, "TIFF"))
    assert "has no picture" in refusal(None)
    assert "cannot read the picture" in refusal(tmp_path / "absent.png")


def test_limits_are_checked_before_any_pixel_is_decoded(monkeypatch):
    monkeypatch.setattr(decoding, "_upright_rgb", None)
    sound = encoded(PICTURE)
    assert "8193 by 8192 pixels" in refusal(sound, png_header(8193, 8192))
    assert "over 67,108,864 pixels" in refusal(png_header(60_000, 60_000))
    assert "65,535 on a side" in refusal(png_header(1, 70_000))
    assert "pixels together" in refusal(*[png_header(8192, 8192)] * 9)
    assert "has 101 pictures" in refusal(*[sound] * 101)


@pytest.mark.parametrize("is_progressive", [False, True])
def test_a_jpeg_may_not_repeat_its_scans_at_will(is_progressive):
    file = encoded(PICTURE, "JPEG", progressive=is_progressive)
    header = file[: file.index(b"\xff\xda")]
    empty_scan = b"\xff\xda\0\x08\x01\x01\0\0\x3f\0"
    assert "too many scans" in refusal(header + empty_scan * 101 + b"\xff\xd9")
    # A phone appends a video to a photo, and any two bytes occur often in that.
    assert np.array_equal(pixels_of(file + b"\xff\xda" * 5000), pixels_of(file))


def test_a_file_may_not_repeat_its_metadata_at_will():
    jpeg = encoded(PICTURE, "JPEG")
    segment = b"\xff\xe1\0\x10Exif\0\0" + bytes(8)
    assert "too many EXIF segments" in refusal(jpeg[:2] + segment * 257 + jpeg[2:])
    png = encoded(PICTURE, icc_profile=bytes(1000))
    start, end = png.index(b"iCCP") - 4, png.index(b"IDAT") - 4
    assert "too many chunks" in refusal(png[:start] + png[start:end] * 257 + png[end:])


def test_exif_tags_that_share_their_data_take_little_memory():
    """Pillow 12 copies the data for each tag, which takes 100 MB here."""
    tags = b"".join(struct.pack("<HHII", 1000 + number, 7, 100_000, 8) for number in range(1000))
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 1000) + tags + bytes(100_000)
    file = encoded(PICTURE, exif=exif)
    pixels_of(encoded(PICTURE, exif=Image.Exif().tobytes()))  # It imports what Pillow needs.
    tracemalloc.start()
    try:
        pixels_of(file)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 10 << 20


@given(st.builds(Size, st.integers(1, 65_535), st.integers(1, 1024)), st.integers(1, 5000))
def test_a_grid_keeps_within_its_budget_for_any_proportions(size, most):
    for turned in (size, Size(*size[::-1])):
        nearest = sizes.nearest_grid(turned, 32, min(64, most), most)
        for grid in (nearest, sizes.largest_grid(turned, 48, most)):
            assert min(grid) >= 1
            assert grid.width * grid.height <= most
