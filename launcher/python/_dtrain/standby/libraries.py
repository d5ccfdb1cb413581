"""The libraries that a standby may import before the program's first line.

Importing one touches none of the user's files, and leaves alone what the program may have set up
before it. tests/e2e/test_standby_libraries.py checks each, and the manual lists them.
"""

LISTED = frozenset(
    {
        "PIL",
        "accelerate",
        "datasets",
        "dtrain",
        "einops",
        "huggingface_hub",
        "hydra",
        "ignite",
        "lightning",
        "lightning_fabric",
        "numpy",
        "omegaconf",
        "packaging",
        "pandas",
        "peft",
        "psutil",
        "pyarrow",
        "pytorch_lightning",
        "safetensors",
        "scipy",
        "sklearn",
        "timm",
        "tokenizers",
        "torch",
        "torchdata",
        "torchmetrics",
        "torchvision",
        "tqdm",
        "transformers",
        "trl",
        "typing_extensions",
        "yaml",
    }
)
