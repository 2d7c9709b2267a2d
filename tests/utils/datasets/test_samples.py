"""Drawing samples from a dataset, and decoding its images and audio."""

import random
import struct
import tracemalloc
from pathlib import Path

from veribench.benchmarks.samples.encoders import UnreadableSample, read_audio, read_image
from veribench.benchmarks.task.usage import UPRIGHT_RGB_LINES
from veribench.core.common.errors import SkipModel
from veribench.core.common.notices import WarningKind
from veribench.utils.datasets import archives
from veribench.utils.datasets.sampling import RowIndex, open_source

import numpy as np
import pytest
from PIL import Image, ImageOps

from helpers import plan
from labelled_data import drawn, save_table, save_text
from onnx_graphs import classifier, noise


def test_the_samples_drawn_depend_only_on_content_and_exclude_calibration_samples():
    lines = [f"sentence {n}" for n in range(300)]
    first, rows = drawn(save_text("a.txt", "\n".join(lines)), 50)
    random.Random(0).shuffle(lines)
    second, same = drawn(save_text("b.txt", "\r\n".join(lines)), 50)
    assert (first.digest, [row.text for row in rows]) == (second.digest, [row.text for row in same])
    assert first.digest != drawn("a.txt", 51)[0].digest
    assert len({row.text for row in [*drawn("a.txt", 270)[1], *drawn("a.txt", 30, held_out=True)[1]]}) == 300


def test_memory_does_not_grow_with_the_size_of_the_data():
    save_text("big.txt", "".join(f"{n} {'word ' * 400}\n" for n in range(10_000)))
    np.savez("big.npz", x=np.random.default_rng(0).random((5000, 500)))
    for name in ("big.txt", "big.npz"):
        tracemalloc.start()
        assert drawn(name, 10)[0].rows >= 5000
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < Path(name).stat().st_size / 10


def test_stray_unlabelled_and_missing_files_are_counted_and_named():
    for name in ("cat/1.png", "cat/._1.png", "dog/2.PNG", "loose.png"):
        (path := Path("val", name)).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (2, 2), len(name)).save(path)
    Path("val/dog/notes.docx").touch()
    index = RowIndex(open_source("val"), "label")
    assert (index.rows, index.labels) == (2, {"cat", "dog"})
    assert set(index.left_out.split("; ")) == {"2 stray (cat/._1.png, dog/notes.docx)", "1 without a label (loose.png)"}
    save_table("val/files.csv", [("cat\\1.png", "cat"), ("gone.png", "dog")], ("file", "label"))
    assert RowIndex(open_source("val/files.csv"), "label").left_out == "1 missing (gone.png)"


def test_duplicate_rows_give_a_warning():
    np.savez("copies.npz", x=np.tile(noise(5, 32), (100, 1)))
    (cell,) = plan(["--model", classifier("m.onnx"), "--data", "copies.npz", "--precision", "int8"]).cells
    assert cell.warning_text(WarningKind.REPEATED_SAMPLES).startswith("only 5 of 450 differ")
    assert cell.warning_text(WarningKind.CALIBRATED_ON_SCORED_DATA).startswith("450 scored samples")


def test_an_npz_in_column_order_reads_like_one_in_row_order(monkeypatch):
    monkeypatch.setattr(archives, "BLOCK_BYTES", 300_000)
    x, labels = np.random.default_rng(0).random((4001, 20, 25)), np.array([b"cat", "café".encode()] * 2001)[:4001]
    np.savez("rows.npz", x=x, label=labels)
    np.savez("columns.npz", x=np.asfortranarray(x), y=labels)
    wanted = drawn("rows.npz", 50)
    tracemalloc.start()
    assert drawn("columns.npz", 50, columns={"label": "y"})[1] == wanted[1]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (peak < x.nbytes / 5, {row.answer for row in wanted[1]}) == (True, {"cat", "café"})


def test_an_image_is_turned_upright_and_16_bit_pixels_are_scaled():
    exif = Image.Exif()
    exif[0x0112] = 6  # on its side
    Image.new("RGB", (4, 2)).save("side.jpg", exif=exif)
    Image.fromarray(np.full((2, 2), 0x8000, np.uint16)).save("deep.png")
    assert (read_image("side.jpg").size, read_image("deep.png").getpixel((0, 0))) == ((2, 4), (128, 128, 128))
    for file in ("side.jpg", "deep.png"):  # a card's lines must read them as scoring does
        exec("\n".join(UPRIGHT_RGB_LINES), names := {"image": Image.open(file), "ImageOps": ImageOps})
        assert np.array_equal(names["image"], read_image(file))


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_an_image_with_32_bit_pixels_is_refused(dtype):
    Image.fromarray(np.ones((2, 2), dtype)).save("wide.tif")
    with pytest.raises(SkipModel, match="32-bit pixels"):
        read_image("wide.tif")


def test_odd_exif_data_does_not_spoil_an_image():
    """Its resolution is stored as text, which Pillow reads and cannot write again."""
    entries = struct.pack("<HHIHH", 0x0112, 3, 1, 6, 0) + struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    Image.new("RGB", (4, 2)).save("odd.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0\x02\0" + entries + bytes(4))
    assert read_image("odd.jpg").size == (2, 4)


def test_a_flac_stream_of_unknown_length_is_reported_as_unreadable():
    import soundfile

    soundfile.write("clip.flac", np.sin(np.arange(16000) / 9), 16000)
    assert len(read_audio("clip.flac", 16000)) == 16000
    stream = bytearray(Path("clip.flac").read_bytes())
    stream[22:26] = bytes(4)  # the count of samples, in STREAMINFO
    Path("clip.flac").write_bytes(stream)
    with pytest.raises(UnreadableSample):
        read_audio("clip.flac", 16000)
