"""Which of the processes that `accelerate launch` or `torchrun` started speaks for them all."""

import os


def leads() -> bool:
    """Whether this process is the first of its launch, or was started alone."""
    return os.environ.get("RANK", "0") == "0"
