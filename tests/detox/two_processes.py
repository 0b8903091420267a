"""What each process of a launch runs."""

import os
import sys
from pathlib import Path

from provider_client.repair.processes import leads
from tests.detox.plumbing import run
from tests.support.pipelines import tiny_sd

REPOSITORY = Path(__file__).parents[2]


def repair_both_ways(folder):
    settings = {"lora": True, "steps": 3, "batch_size": 3, "learning_rate": 0.01}
    for method in ("default", "paper"):
        run(tiny_sd(), folder / method, method=method, **settings)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    repair_both_ways(folder)
    if leads():
        (folder / f"{os.environ['RANK']}.main").touch()
