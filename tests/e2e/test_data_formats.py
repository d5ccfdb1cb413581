"""The readers, judged by what training makes of the same pictures in each format."""

import numpy as np
import pytest
import torch
from harness import ROOT
from PIL import Image
from reference import largest_difference, make_model, read_split, weights
from torch import nn


def arrays_of(data, split):
    images, labels = read_split(data, split)
    return (images[:, 0] * 255).round().byte().numpy(), labels.numpy()


@pytest.fixture
def npy(tmp_path, data):
    def write(convert=lambda images: images, names=("{}_images", "{}_labels")):
        folder = tmp_path / "arrays"
        folder.mkdir(exist_ok=True)
        for split in ("train", "test"):
            images, labels = arrays_of(data, split)
            np.save(folder / names[0].format(split), convert(images))
            np.save(folder / names[1].format(split), labels)
        return folder

    return write


@pytest.mark.parametrize(
    "convert",
    [
        lambda images: images[..., None],
        np.asfortranarray,
        lambda images: images.reshape(len(images), -1) / 255,
    ],
    ids=["channels-last", "column-major", "rows-of-doubles"],
)
def test_npy_gives_the_weights_of_idx(launch, config, npy, convert):
    folder = npy(convert, names=("X_{}", "y_{}"))
    jobs = [launch(1, config, *more) for more in ([], [f"data={{format: npy, path: {folder}}}"])]
    assert largest_difference(*(weights(job.finish()) for job in jobs)) < 1e-6


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda file: file.write_bytes(file.read_bytes()[:-1]), "is truncated"),
        (lambda file: np.save(file, np.zeros(400, object)), "holds the type '|O'"),
        (lambda file: np.save(file, np.full(400, -1)), "has the label -1 at index 0"),
        (lambda file: np.save(file, np.zeros(399)), "has 399 labels"),
    ],
)
def test_a_bad_npy_file_is_named(launch, config, npy, damage, complaint):
    file = npy() / "train_labels.npy"
    damage(file)
    job = launch(1, config, f"data={{format: npy, path: {file.parent}}}").finish(2)
    assert f"{file}: {complaint}" in job.stderr


def test_npy_of_any_real_type_and_byte_order_is_read_alike(launch, config, npy):
    def train_on(convert, label_type):
        folder = npy(lambda images: convert(images // 100))
        for split in ("train", "test"):
            np.save(
                folder / f"{split}_labels",
                np.load(folder / f"{split}_labels.npy").astype(label_type),
            )
        job = launch(
            1, config, f"data={{format: npy, path: {folder}}}", "train.max_steps=1"
        ).finish()
        assert job.stderr == ""
        return weights(job)

    expected = train_on(np.float32, "i8")
    for kind in (">f2", ">f4", ">i2", "<u2", ">u4", "<u8", "<g", ">g"):
        assert (
            largest_difference(
                train_on(lambda x, kind=kind: np.asfortranarray(x.astype(kind)), kind), expected
            )
            == 0
        ), kind
    # The upper half of an unsigned type is not taken for negative numbers.
    high = (
        train_on(lambda x, kind=kind: (x > 1).astype(kind) * 33_000, "u1") for kind in ("u2", "f4")
    )
    assert largest_difference(*high) == 0


def test_npy_parts_of_two_types_and_a_loss_that_is_no_number_are_warned_of(launch, config, npy):
    file = npy() / "test_images.npy"
    images = np.load(file).astype("f4")
    images[3, 0, 0] = np.nan
    np.save(file, images)
    said = (
        launch(2, config, f"data={{format: npy, path: {file.parent}}}", "checkpoint.best=loss")
        .finish()
        .stderr
    )
    assert (
        said.count("holds float32, but the training data is uint8, and only uint8 is divided") == 1
    )
    assert "the test loss is not finite" in said


def test_a_part_that_is_named_for_validation_is_not_the_test_part(launch, config, npy):
    folder = npy()
    for content in ("images", "labels"):
        (folder / f"test_{content}.npy").rename(folder / f"val_{content}.npy")
    arguments = [config, f"data={{format: npy, path: {folder}}}"]
    job = launch(1, *arguments, "data.validation=val").finish()
    assert [job.metrics(split)[-1]["samples"] for split in ("validation", "test")] == [101, 80]
    assert "has no such part" in launch(1, *arguments, "data.validation=dev").finish(2).stderr


@pytest.fixture
def pictures(tmp_path):
    """Every kind of picture in several sizes, among stray files."""
    random = np.random.default_rng(0)
    kinds = [("RGB", "png"), ("L", "PNG"), ("RGBA", "png"), ("P", "png"), ("1", "png")]
    kinds += [("RGB", "jpg"), ("L", "JPEG"), ("CMYK", "jpeg")]
    root = tmp_path / "pictures"
    for split in ("train", "val"):
        for name in ("cat", "dog é", "emu"):
            (root / split / name / "nested").mkdir(parents=True)
            for stray in ("Thumbs.db", "._0.png", "../notes.txt"):
                (root / split / name / stray).write_text("stray")
            for index, (mode, suffix) in enumerate(kinds):
                pixels = random.integers(256, size=(3, 3, 4), dtype=np.uint8)
                picture = (
                    Image.fromarray(pixels)
                    .convert("RGB")
                    .resize(random.integers(8, 40, 2).tolist())
                )
                picture.convert(mode).save(
                    root / split / name / ("nested" * (index % 2)) / f"{index}.{suffix}"
                )
        (root / split / ".ipynb_checkpoints").mkdir()
    return root


@pytest.mark.parametrize(("channels", "mode"), [(3, "RGB"), (1, "L")])
def test_an_image_folder_is_read_as_pillow_reads_it(launch, config, pictures, channels, mode):
    overrides = [f"data={{format: image_folder, path: pictures, resize: 12, channels: {channels}}}"]
    job = launch(
        2, config, *overrides, "train={epochs: 30, batch_size: 24}", "eval.every_epochs=99"
    ).finish()
    files = sorted(pictures.glob("val/*/**/[0-9].*"))
    read = [Image.open(file).convert(mode).resize((12, 12), Image.BILINEAR) for file in files]
    images = torch.tensor(np.stack(read)).reshape(24, 12, 12, channels).permute(0, 3, 1, 2) / 255
    model = make_model("mlp", side=12, classes=3)
    model.fc1 = nn.Linear(144 * channels, 512)
    model.load_state_dict(weights(job))
    loss = nn.functional.cross_entropy(model(images), torch.arange(24) // 8).item()
    assert job.metrics("test")[-1]["samples"] == 24
    assert job.metrics("test")[-1]["loss"] == pytest.approx(loss, abs=2e-3)


@pytest.mark.parametrize("name", ["2.png", "6.JPEG"])
def test_a_damaged_picture_is_named_when_it_is_first_needed(launch, config, pictures, name):
    file = pictures / "val" / "emu" / name
    file.write_bytes(file.read_bytes()[:-40])
    job = launch(
        2, "--max-restarts=2", config, "data={format: image_folder, path: pictures}"
    ).finish(2)
    assert f"{file}: is damaged" in job.summary["root_cause"]["detail"]
    assert job.metrics("train"), "test pictures must not be read before the evaluation"
    assert job.summary["restarts"] == 0


def test_the_cifar10_recipe_runs_on_files_of_that_format(launch, tmp_path):
    folder = tmp_path / "cifar" / "cifar-10-batches-bin"
    folder.mkdir(parents=True)
    random = np.random.default_rng(0)
    for name in [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]:
        records = random.integers(256, size=(7, 3073), dtype=np.uint8)
        records[:, 0] %= 10
        records.tofile(folder / f"{name}.bin")
    recipe = [
        ROOT / "configs" / "cifar10.yaml",
        "data.path=cifar",
        "train={batch_size: 16, max_steps: 2}",
    ]
    job = launch(2, *recipe, "optimizer.lr=1e-4").finish()
    assert "11181642 parameters on 35 samples" in job.stdout

    model = make_model("resnet18", side=32, classes=10)
    model.conv1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False)
    model.load_state_dict(weights(job))
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    images = (torch.tensor(records[:, 1:]).view(7, 3, 32, 32) / 255 - mean) / std
    loss = nn.functional.cross_entropy(model.eval()(images), torch.tensor(records[:, 0]).long())
    assert job.metrics("test")[-1]["loss"] == pytest.approx(loss.item(), rel=1e-4)

    (folder / "data_batch_3.bin").write_bytes(b"\0" * 5000)
    assert "data_batch_3.bin: is truncated" in launch(1, *recipe).finish(2).stderr
