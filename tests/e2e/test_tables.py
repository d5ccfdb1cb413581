"""Regression and classes from a CSV file, to the predictions."""

import json
import shutil

import numpy as np
import pytest
import torch
from harness import DTRAIN, ROOT
from reference import largest_difference, weights
from torch import nn

HEADER = ["size", "age", "town", "price"]


def houses(count, seed=0):
    random = np.random.default_rng(seed)
    size, age = random.uniform(30, 200, count).round(1), random.integers(80, size=count)
    town = random.choice(["Ely", "São Paulo", "Rye, East"], count)
    price = 3000 * size - 900 * age + 50_000 * (town == "Ely") + 0.25
    return [
        list(row)
        for row in zip(size.tolist(), age.tolist(), town.tolist(), price.round(2).tolist())
    ]


def as_text(rows, separator=",", header=HEADER, mark="."):
    def cell(value):
        text = str(value).replace(".", mark)
        return f'"{text}"' if separator in text else text

    return "".join(separator.join(map(cell, row)) + "\n" for row in [header, *rows])


@pytest.fixture
def table(tmp_path):
    (tmp_path / "houses.csv").write_text(as_text(houses(200)))
    (tmp_path / "houses.yaml").write_text(
        """
        seed: 7
        data: {format: csv, path: houses.csv, target: price, categorical: [town]}
        model: {name: mlp, hidden: [16]}
        loss: {name: mse}
        optimizer: {lr: 0.05, momentum: 0.9}
        train: {epochs: 2, batch_size: 50}
        """
    )
    return tmp_path / "houses.yaml"


def test_regression_is_pytorchs_on_values_standardised_from_the_training_part(
    launch, table, tmp_path
):
    parts = {"train": houses(120), "test": houses(31, seed=1)}
    (tmp_path / "parts").mkdir()
    for name, rows in parts.items():
        (tmp_path / "parts" / f"{name.title()}.CSV").write_text(as_text(rows))
    arguments = [table, "data.path=parts"]
    first = launch(1, *arguments, "optimizer.lr=0").finish()
    job = launch(3, *arguments, "train.accumulate=2").finish()

    numbers = {name: np.array([[*row[:2], row[3]] for row in rows]) for name, rows in parts.items()}
    mean, deviation = numbers["train"].mean(0), numbers["train"].std(0)

    def tensors(name):
        scaled = (numbers[name] - mean) / deviation
        towns = [
            [row[2] == town for town in ("Ely", "Rye, East", "São Paulo")] for row in parts[name]
        ]
        return torch.tensor(np.c_[scaled[:, :2], towns]).float(), torch.tensor(
            scaled[:, 2:]
        ).float()

    model = nn.Sequential()
    model.fc1, model.relu, model.fc2 = nn.Linear(5, 16), nn.ReLU(), nn.Linear(16, 1)
    model.load_state_dict(weights(first))
    optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9)
    inputs, targets = tensors("train")
    for epoch in range(2):
        for rows in torch.randperm(120, generator=torch.Generator().manual_seed(7 + epoch)).split(
            50
        ):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(inputs[rows]), targets[rows]).backward()
            optimizer.step()
    assert largest_difference(weights(job), model.state_dict()) < 1e-6

    prices = numbers["test"][:, 2]
    errors = model(tensors("test")[0]).detach().numpy()[:, 0] * deviation[2] + mean[2] - prices
    expected = {
        "rmse": (errors**2).mean() ** 0.5,
        "mae": abs(errors).mean(),
        "r2": 1 - (errors**2).mean() / prices.var(),
    }
    line = job.metrics("test")[-1]
    assert {name: line[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert "accuracy" not in line


def test_predictions_go_by_column_name_in_the_targets_units_without_the_training_data(
    launch, table, predict, tmp_path
):
    job = launch(2, table, "train.epochs=60", "eval.every_epochs=99").finish()
    assert "on 160 samples" in job.stdout
    (tmp_path / "houses.csv").unlink()
    new = houses(7, seed=2)
    rows = [["x", town, age, size] for size, age, town, _ in new]
    (tmp_path / "new.csv").write_text(as_text(rows, ";", ["note", "TOWN", "Age", "size"], mark=","))
    alone, shared = (
        [
            float(row["prediction"])
            for row in predict(f"--nproc-per-node={n}", job.run_dir, "new.csv")
        ]
        for n in (1, 3)
    )
    assert alone == pytest.approx([row[3] for row in new], abs=15_000)
    assert shared == pytest.approx(alone, rel=1e-5)


def test_regression_resumes_exactly_and_folds_standardise_each_by_itself(launch, table, evaluate):
    first = launch(2, table, "data.validation=0.25", "train.max_steps=4").finish()
    resumed = launch(2, "--resume", table, "data.validation=0.25", run_dir=first.run_dir).finish()
    assert (
        largest_difference(
            weights(resumed), weights(launch(2, table, "data.validation=0.25").finish())
        )
        == 0
    )

    run = launch(2, table, "folds=2").finish().run_dir
    folds = json.loads((run / "folds.json").read_text())["folds"]
    assert [fold["samples"] for fold in folds] == [100, 100]
    assert evaluate(run / "fold-2")["rmse"] == pytest.approx(folds[1]["rmse"])
    means = [
        json.loads((run / f"fold-{n}" / "model.json").read_text())["targets"][0]["mean"]
        for n in (1, 2)
    ]
    assert means[0] != means[1]
    assert np.mean(means) == pytest.approx(np.mean([row[3] for row in houses(200)]))


def test_a_table_as_spreadsheets_save_it_gives_the_same_weights(launch, table, tmp_path):
    rows = houses(200)
    indexed = [[number, *row, ""] for number, row in enumerate(rows)]
    saved = {
        "decimal marks": as_text(rows, ";", mark=",").replace("\n", "\r\n").encode("utf-8-sig"),
        "line 3 is the header": (
            "price, by house\t\t\t\n\n" + as_text(rows, "\t").replace("\n", "\n\t\t\t\n")
        ).encode("utf-16"),
        "column 1 has no name": (
            "sep=|\n" + as_text(indexed, "|", ["", "size", "age", " Town ", "PRICE", ""])
        ).encode(),
    }
    clean = weights(launch(1, table).finish())
    for said, content in saved.items():
        (tmp_path / "houses.csv").write_bytes(content)
        job = launch(1, table).finish()
        assert largest_difference(weights(job), clean) == 0
        assert said in job.stderr


@pytest.mark.parametrize(
    ("row", "override", "complaint"),
    [
        (
            b"50,,Ely,1.5",
            "seed=1",
            ":4: the column 'age' has a missing value; fill it in, or set data.missing",
        ),
        (
            b"50,old,Ely,1.5",
            "seed=1",
            ":4: the column 'age' has the text 'old', which is not a number",
        ),
        (b'50,"1,200",Ely,1.5', "seed=1", ":4: has '1,200' with a comma, and line 2 has"),
        (b"50,1 96,Ely,1.5", "seed=1", "has '1 96', whose marks do not stand between thousands"),
        (b"Total,9", "seed=1", ":4: has 2 cells, but the header in line 1 has 4"),
        (b'50,1,"Ely,1.5', "seed=1", ":4: has a quote that does not close"),
        (b"50,1,S\xe3o,1.5", "seed=1", ":4: is not UTF-8"),
        (b"", "data.categorical=[]", "list it in data.categorical, or in data.ignore"),
        (b"", "data.target=prize", ":1: has no column 'prize'; the nearest is 'price'"),
        (b"", "loss.name=cross_entropy", "to predict numbers, set loss.name to mse"),
    ],
)
def test_a_bad_table_is_refused_with_its_line(launch, table, tmp_path, row, override, complaint):
    (tmp_path / "houses.csv").write_bytes(as_text(houses(2)).encode() + row)
    assert complaint in launch(1, table, override).finish(2).stderr


def test_commas_that_may_mark_thousands_are_refused(launch, table, tmp_path):
    (tmp_path / "houses.csv").write_text("size;town;price\n5;Ely;1,200\n6;Ely;900\n")
    assert (
        ":2: has '1,200', whose comma may mark decimals or thousands"
        in launch(1, table).finish(2).stderr
    )


def test_marks_between_thousands_are_read_where_the_file_shows_what_they_mean(
    launch, table, tmp_path
):
    weights = set()
    for cells in ("9581.24|1965|7", "9,581.24|1,965|7", "9.581,24|1.965|7", "9 581,24|1 965|7"):
        rows = [f"{cell};Ely;{cell}\n" for cell in cells.split("|") * 9]
        (tmp_path / "houses.csv").write_text("size;town;price\n" + "".join(rows))
        weights.add((launch(1, table).finish().run_dir / "model.safetensors").read_bytes())
    assert len(weights) == 1


def test_a_misspelt_category_is_pointed_out(launch, table, tmp_path):
    (tmp_path / "houses.csv").write_text(as_text([[50, 1, "ELY", 1.5], *houses(50)]))
    said = launch(1, table).finish().stderr
    assert "has 'Ely' in more than one letter case" in said
    assert "has 1 value in only one row, such as 'ELY' in line 2" in said


def test_missing_values_are_dropped_or_filled_aloud(launch, table, predict, tmp_path):
    gaps = [[50, "NA", "Ely", 1.5], [60, 5, "Ely", ""]]
    (tmp_path / "houses.csv").write_text(as_text(houses(200) + gaps))
    dropped, filled = (launch(1, table, f"data.missing={way}").finish() for way in ("drop", "mean"))
    assert "left out 2 rows with a missing value" in dropped.stderr
    assert "left out 1 row" in filled.stderr
    assert "1 missing value: the column's mean" in filled.stderr

    mean_age = json.loads((filled.run_dir / "model.json").read_text())["columns"][1]["mean"]
    (tmp_path / "new.csv").write_text(as_text([gaps[0], [50, mean_age, "Ely", ""]]))
    assert [bool(row["prediction"]) for row in predict(dropped.run_dir, "new.csv")] == [False, True]
    without, with_mean = predict(filled.run_dir, "new.csv")
    assert without == with_mean


def test_classes_are_answered_by_name_and_stay_text(
    launch, table, predict, evaluate, start, tmp_path
):
    rows = [[*row[:3], "=big()" if row[0] > 115 else "small/tiny"] for row in houses(200)]
    (tmp_path / "houses.csv").write_text(as_text(rows))
    job = launch(
        2, table, "loss.name=cross_entropy", "train.epochs=20", "eval.every_epochs=99"
    ).finish()
    predicted = [row["prediction"] for row in predict(job.run_dir, "houses.csv")]
    assert set(predicted) == {"'=big()", "small/tiny"}
    accuracy = np.mean([name.lstrip("'") == row[3] for name, row in zip(predicted, rows)])
    assert evaluate(job.run_dir, "houses.csv")["accuracy"] == accuracy > 0.95

    (tmp_path / "other.csv").write_text(as_text([[50, 1, "Oslo", "huge"]]))
    assert (
        ":2: has the class 'huge'"
        in start(DTRAIN, "evaluate", job.run_dir, "other.csv").finish(2).stderr
    )
    unseen = start(DTRAIN, "predict", job.run_dir, "other.csv", "-o", "out.csv").finish()
    assert "that the training data lacks, such as 'Oslo'" in unseen.stderr


def test_evaluate_warns_that_a_changed_table_is_split_anew(launch, table, start, tmp_path):
    run = launch(1, table).finish().run_dir
    assert start(DTRAIN, "evaluate", run).finish().stderr == ""
    (tmp_path / "houses.csv").write_text(as_text(houses(201)))
    assert "samples that the model has seen" in start(DTRAIN, "evaluate", run).finish().stderr


def test_the_fixture_of_model_json_still_predicts(predict, tmp_path):
    run = shutil.copytree(ROOT / "tests" / "fixtures" / "model-v1", tmp_path / "old")
    found = [float(row["prediction"]) for row in predict(run, run / "input.csv")]
    assert found == pytest.approx(np.loadtxt(run / "expected.csv", skiprows=1).tolist(), rel=1e-5)
