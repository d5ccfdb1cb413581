"""The built-in language model, beside PyTorch and Transformers."""

import numpy as np
import pytest
import torch
from harness import ROOT
from reference import Gpt, largest_difference, weights
from torch import nn

DISTILGPT2 = ROOT / ".cache" / "distilgpt2"
CONTEXT = 16


@pytest.fixture
def tokens(tmp_path):
    """As nanoGPT prepares them. Neither file fills its last window."""
    (tmp_path / "tokens").mkdir()
    random = np.random.default_rng(0)
    for name, count in (("train", 341), ("val", 70)):
        (random.integers(3, size=count).cumsum() % 300).astype("u2").tofile(
            tmp_path / "tokens" / f"{name}.bin"
        )
    (tmp_path / "gpt.yaml").write_text(
        """
        seed: 7
        data: {format: tokens, path: tokens, context: 16}
        model: {name: gpt, width: 32, depth: 2, heads: 2, vocabulary: 300}
        optimizer: {lr: 0.1, momentum: 0.9}
        train: {epochs: 2, batch_size: 10}
        """
    )
    return tmp_path / "gpt.yaml"


def windows_of(file, context=CONTEXT):
    all_tokens = torch.tensor(np.fromfile(file, "u2").astype("i8"))
    return [all_tokens[at : at + context + 1] for at in range(0, len(all_tokens) - 1, context)]


def mean_loss(scores_of, windows):
    losses = [
        nn.functional.cross_entropy(scores_of(w[None, :-1])[0], w[1:], reduction="none")
        for w in windows
    ]
    return torch.cat(losses).mean()


def test_training_is_pytorchs_with_every_token_counting_alike(launch, tokens, predict, tmp_path):
    model = Gpt(300, CONTEXT, 32, 2, 2)
    model.load_state_dict(Gpt.transposed(weights(launch(1, tokens, "optimizer.lr=0").finish())))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
    train, test = (windows_of(tmp_path / "tokens" / name) for name in ("train.bin", "val.bin"))
    for epoch in range(2):
        for rows in torch.randperm(
            len(train), generator=torch.Generator().manual_seed(7 + epoch)
        ).split(10):
            optimizer.zero_grad()
            mean_loss(model, [train[row] for row in rows]).backward()
            optimizer.step()

    # The last batch has two windows, so one of three ranks gets none.
    for ranks, *more in ([1], [3, "train.accumulate=2", "optimizer.zero=true", "ddp.sharded=true"]):
        job = launch(ranks, tokens, *more).finish()
        assert largest_difference(Gpt.transposed(weights(job)), model.state_dict()) < 2e-5
        line = job.metrics("test")[-1]
        assert line["loss"] == pytest.approx(mean_loss(model, test).item(), abs=1e-5)
        assert line["perplexity"] == pytest.approx(np.exp(line["loss"]))
    following = [model(window[None, :CONTEXT])[0, -1].argmax().item() for window in test]
    assert [int(row["prediction"]) for row in predict(job.run_dir, "tokens/val.bin")] == following


def test_text_is_learnt_as_bytes_and_resumes_exactly(launch, tokens, predict, tmp_path):
    (tmp_path / "verse.txt").write_text("abcde" * 300)
    arguments = [
        tokens,
        "data.path=verse.txt",
        "model={vocabulary: null, dropout: 0.1}",
        "train.epochs=10",
        "optimizer={name: adamw, momentum: 0, lr: 0.005}",
    ]
    first = launch(2, *arguments, "train.max_steps=13").finish()
    resumed = launch(2, "--resume", *arguments, run_dir=first.run_dir).finish()
    assert largest_difference(weights(resumed), weights(launch(2, *arguments).finish())) == 0
    (tmp_path / "prompts.txt").write_text("ab\r\n" + "abcde" * 9 + "abcd\n")
    assert [chr(int(row["prediction"])) for row in predict(first.run_dir, "prompts.txt")] == [
        "c",
        "e",
    ]


def test_a_token_beyond_the_vocabulary_is_named(launch, tokens):
    assert (
        "train.bin: has the token 2" in launch(1, tokens, "model.vocabulary=200").finish(2).stderr
    )


@pytest.mark.frameworks
@pytest.mark.parametrize("source", ["random", "distilgpt2"])
def test_weights_go_to_and_from_transformers(launch, tmp_path, source):
    transformers = pytest.importorskip(
        "transformers", reason="needs transformers: scripts/test-frameworks runs this"
    )
    if source == "random":
        sizes = {"vocab_size": 99, "n_positions": 40, "n_embd": 48, "n_layer": 2, "n_head": 3}
        folder, text = tmp_path / "saved", np.arange(130) ** 2 % 99
        transformers.GPT2LMHeadModel(
            transformers.GPT2Config(**sizes, initializer_range=0.2)
        ).save_pretrained(folder)
    elif (DISTILGPT2 / "model.safetensors").exists():
        folder = DISTILGPT2
        text = transformers.AutoTokenizer.from_pretrained(folder)(
            (ROOT / "LICENSE").read_text()
        ).input_ids[:130]
    else:
        pytest.skip("scripts/test-frameworks could not fetch distilgpt2")
    (tmp_path / "tokens").mkdir()
    for name in ("train.bin", "val.bin"):
        np.array(text, "u2").tofile(tmp_path / "tokens" / name)
    (tmp_path / "gpt.yaml").write_text(
        f"""
        data: {{format: tokens, path: tokens, context: 40}}
        model: {{name: gpt, weights: "{folder}"}}
        optimizer: {{lr: 0.001}}
        checkpoint: {{enabled: false}}
        """
    )
    job = launch(1, "gpt.yaml").finish()

    def loss_of(saved):
        model = transformers.GPT2LMHeadModel.from_pretrained(saved).eval()
        with torch.no_grad():
            return mean_loss(
                lambda x: model(x).logits, windows_of(tmp_path / "tokens" / "val.bin", 40)
            ).item()

    before, after = job.metrics("train")[0]["loss"], job.metrics("test")[0]["loss"]
    assert (before, after) == pytest.approx((loss_of(folder), loss_of(job.run_dir)), abs=1e-4)
    assert after < before
