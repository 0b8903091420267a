"""Where the open model's weights are, and how to sample from it."""

import os
from pathlib import Path

STEPS = 20


def weights_folder() -> Path:
    """The trained weights. They are in the repository, but not in the wheel."""
    in_repository = Path(__file__).parents[2] / "open_testbed_weights"
    folder = Path(os.environ.get("SENTINEL_OPEN_WEIGHTS", in_repository))
    if not (folder / "subjects.json").is_file():
        raise FileNotFoundError(
            f"{folder} does not hold the open testbed's weights: run from a checkout, or set "
            "SENTINEL_OPEN_WEIGHTS to the repository's open_testbed_weights folder"
        )
    return folder
