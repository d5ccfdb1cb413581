"""Picture files, pixel by pixel beside Pillow, and what becomes of the other files in a folder."""

import io
import shutil
import struct

import numpy as np
import pytest
import torch
from harness import DTRAIN, ROOT
from PIL import Image, PngImagePlugin
from reference import largest_difference, weights
from safetensors.torch import save_file

HEIGHT, WIDTH = 16, 21
FOLDER = "data={format: image_folder, path: pictures}"


def noise(mode, size=(WIDTH, HEIGHT)):
    pixels = np.random.default_rng(0).integers(256, size=(size[1], size[0], 4), dtype=np.uint8)
    picture = Image.fromarray(pixels)
    return (picture if "A" in mode else picture.convert("RGB")).convert(mode)


def bmp(bits, compression, body, extra=b"", height=HEIGHT, colours=0):
    header = struct.pack(
        "<IiiHHIIiiII", 40, WIDTH, height, 1, bits, compression, 0, 0, 0, colours, 0
    )
    return b"BM" + struct.pack("<III", 0, 0, 54 + len(extra)) + header + extra + body


def with_sampling(factors):
    """A larger JPEG whose header claims another size and sampling. Its data still decodes."""
    saved = io.BytesIO()
    noise("RGB", (160, 160)).save(saved, "JPEG", subsampling=0, quality=20)
    content = bytearray(saved.getvalue())
    frame = content.index(b"\xff\xc0")
    content[frame + 5 : frame + 9] = struct.pack(">HH", HEIGHT, WIDTH)
    content[frame + 11], content[frame + 14], content[frame + 17] = factors
    return bytes(content)


def write_every_kind(folder):
    folder.mkdir()
    gamma = PngImagePlugin.PngInfo()
    gamma.add(b"gAMA", struct.pack(">I", 100_000))
    kinds = [(mode, "png", {"pnginfo": gamma}) for mode in ("1", "L", "LA", "P", "RGB", "RGBA")]
    kinds += [("RGB", "jpg", {"subsampling": n, "progressive": n == 1}) for n in range(3)]
    kinds += [
        ("L", "jpeg", {}),
        ("CMYK", "JPG", {}),
        ("RGB", "webp", {}),
        ("RGBA", "webp", {"lossless": True}),
    ]
    kinds += [("RGB", "webp", {"save_all": True, "append_images": [noise("L")]})]
    kinds += [(mode, "bmp", {}) for mode in ("1", "L", "P", "RGB", "RGBA")]
    kinds += [
        (mode, "tif", {"compression": "tiff_lzw"})
        for mode in ("1", "L", "LA", "P", "RGB", "RGBA", "CMYK")
    ]
    kinds += [("RGB", "tiff", {"tiffinfo": {274: turn}}) for turn in range(2, 9)]
    for number, (mode, suffix, options) in enumerate(kinds):
        is_turned = options.get("tiffinfo", {}).get(274, 1) > 4
        noise(mode, (HEIGHT, WIDTH) if is_turned else (WIDTH, HEIGHT)).save(
            folder / f"{number}-{mode}.{suffix}", **options
        )

    junk = np.random.default_rng(1).bytes(4000)
    runs = (
        b"".join(bytes([9, row, 0, 12]) + junk[row : row + 12] + b"\0\0" for row in range(HEIGHT))
        + b"\0\1"
    )
    for name, content in {
        "runs.bmp": bmp(8, 1, runs, junk[:1024], colours=256),
        "nibbles.bmp": bmp(4, 0, junk, junk[:64], colours=16),
        "top-down.bmp": bmp(24, 0, junk, height=-HEIGHT),
        "565.bmp": bmp(16, 3, junk, struct.pack("<III", 0xF800, 0x7E0, 0x1F)),
        "411.jpg": with_sampling([0x41, 0x11, 0x11]),
        "odd.jpg": with_sampling([0x22, 0x21, 0x12]),
    }.items():
        (folder / name).write_bytes(content)


@pytest.mark.parametrize(("channels", "mode"), [(3, "RGB"), (1, "L")])
def test_every_kind_of_picture_has_pillows_pixels(launch, predict, tmp_path, channels, mode):
    """A model whose outputs are its inputs shows what was read."""
    write_every_kind(tmp_path / "kinds")
    count = channels * HEIGHT * WIDTH
    (tmp_path / "arrays").mkdir()
    np.save(tmp_path / "arrays" / "x", np.zeros((2, channels, HEIGHT, WIDTH), "u1"))
    np.save(tmp_path / "arrays" / "y", np.zeros((2, count)))
    layer = {"weight": torch.eye(count), "bias": torch.zeros(count)}
    save_file(
        {f"fc{n}.{k}": v.clone() for n in (1, 2) for k, v in layer.items()},
        tmp_path / "same.safetensors",
    )
    (tmp_path / "same.yaml").write_text(
        f"""
        data: {{format: npy, path: arrays}}
        model: {{name: mlp, hidden: [{count}], weights: same.safetensors}}
        loss: {{name: mse}}
        optimizer: {{lr: 0}}
        """
    )
    rows = predict(launch(1, "same.yaml").finish().run_dir, "kinds")
    assert [row["file"] for row in rows] == sorted(
        file.name for file in (tmp_path / "kinds").iterdir()
    )
    errors = {}
    for row in rows:
        name = row.pop("file")
        found = np.rint(255 * np.array(list(row.values()), float)).reshape(channels, HEIGHT, WIDTH)
        expected = np.atleast_3d(Image.open(tmp_path / "kinds" / name).convert(mode)).transpose(
            2, 0, 1
        )
        errors[name] = abs(found - expected).max()
    assert {name: error for name, error in errors.items() if error} == {}


@pytest.fixture
def unsplit(tmp_path):
    for name, colour, count, suffix in [
        ("red", "red", 20, "png"),
        ("sky", "blue", 10, "bmp"),
        ("zoo", "green", 1, "webp"),
    ]:
        (tmp_path / "pictures" / name).mkdir(parents=True)
        for number in range(count):
            Image.new("RGB", (4, 4), colour).save(
                tmp_path / "pictures" / name / f"{number}.{suffix}"
            )
    return tmp_path / "pictures"


def test_a_folder_is_split_by_class_and_its_pictures_are_named(
    launch, config, unsplit, predict, evaluate
):
    job = launch(
        2,
        config,
        FOLDER,
        "eval.metrics=confusion_matrix",
        "train.epochs=30",
        "eval.every_epochs=99",
    ).finish()
    assert job.metrics("test")[-1]["confusion_matrix"] == [[4, 0, 0], [0, 2, 0], [0, 0, 0]]
    rows = predict("--nproc-per-node=2", job.run_dir, unsplit)
    assert [row["prediction"] for row in rows[:30]] == [row["file"][:3] for row in rows[:30]]
    assert predict(job.run_dir, unsplit / "sky" / "3.bmp")[0]["file"] == "3.bmp"
    shutil.rmtree(unsplit / "red")
    assert evaluate(job.run_dir, unsplit)["confusion_matrix"][1] == [0, 10, 0]


def test_what_is_skipped_is_counted_and_an_emptied_class_is_refused(launch, config, unsplit):
    for name in ("red/a.gif", "sky/b.heic", "red/.hidden", "notes.txt"):
        (unsplit / name).write_text("stray")
    said = launch(2, config, FOLDER).finish().stderr
    assert (
        said.count(
            "skipped 2 files other than PNG, JPEG, WebP, BMP or TIFF, such as pictures/red/a.gif"
        )
        == 1
    )
    assert "skipped 1 file outside the folders of the classes" in said
    (unsplit / "zoo" / "0.webp").rename(unsplit / "zoo" / "0.avif")
    assert "zoo: is a class, but has no PNG" in launch(1, config, FOLDER).finish(2).stderr


@pytest.mark.parametrize("suffix", ["webp", "bmp", "tif"])
def test_a_picture_that_is_cut_short_is_named(launch, config, unsplit, suffix):
    file = unsplit / "red" / f"cut.{suffix}"
    noise("RGB").save(file)
    file.write_bytes(file.read_bytes()[:-60])
    assert f"{file}: is damaged" in launch(1, config, FOLDER).finish(2).stderr


def test_a_run_that_read_only_png_and_jpeg_goes_on_with_those(start, launch, tmp_path):
    old = shutil.copytree(ROOT / "tests" / "fixtures" / "pictures-v1", tmp_path / "old")
    arguments = [old / "job.yaml", "train.max_steps=6"]
    job = launch(1, "--resume", *arguments, run_dir=old / "run").finish()
    assert "resuming after step 3" in job.stdout
    assert "train/b has no PNG or JPEG (data.pictures is png_jpeg), and is left out" in job.stderr
    assert (
        largest_difference(
            weights(job), weights(launch(1, *arguments, "data.pictures=png_jpeg").finish())
        )
        < 1e-6
    )
    start(DTRAIN, "launch", "--resume", old / "run", "train.max_steps=7").finish()
