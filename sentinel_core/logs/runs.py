"""What a report says of the runs behind it, so that a replay can check them later."""

from collections.abc import Iterable

from blake3 import blake3

from sentinel_core.encoding import encode
from sentinel_core.logs.prompt import SALT_BYTES

# For the logs of an examination, which several samples may share. `runs_digest` salts them.
UNSALTED = bytes(SALT_BYTES)


def runs_digest(salt: bytes, runs: Iterable[tuple[bytes, int | None, str]]) -> str:
    """Binds runs in order: each one's prompt, its seed and its log's digest.

    The seed is None where the provider was free to choose it, as in captured traffic.
    """
    return blake3(b"sentinel/2 runs " + encode(list(runs)), key=salt).hexdigest()
