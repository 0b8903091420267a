"""What makes logs from prompts."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Protocol

from provider_client.spool.file import Entry
from sentinel_core.documents.request import Trial
from sentinel_core.logs.profile import Profile
from sentinel_core.logs.prompt import Run

if TYPE_CHECKING:
    from torch import Tensor

# From a fingerprint in a prompt's bytes to that embedding: one row, without a batch axis.
Embeddings = Callable[[str], "Tensor"]


class RunSource(Protocol):
    """A loaded model that runs prompts."""

    @property
    def digest(self) -> str: ...

    def generate(
        self,
        profile: Profile,
        runs: Sequence[Trial | Run],
        calls: int,
        batch_size: int | None = None,
        embeddings: Embeddings | None = None,
    ) -> Iterator[tuple[int, Entry]]:
        """Each run's position and the first `calls` steps of its log, in any order."""
        ...
