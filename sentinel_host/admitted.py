"""The parties that an appliance serves: those named at its start, and those admitted since.

`admit` only puts a card into the state folder. The running appliance notices it there.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from sentinel_core.documents.identity import Card
from sentinel_core.errors import InputError, SentinelError

POLL_SECONDS = 1.0
_FOLDER = "admitted"


def admit(card: Card, state: Path) -> Path:
    """Has the appliance with this state folder serve the card's owner. Gives the card's copy."""
    if not (state / "runtime").exists():
        raise InputError(f"no enclave has been served from {state}; name its folder with --state")
    path = state / _FOLDER / f"{card.key}.card"
    card.save(path)
    return path


class Admitted:
    """The current `cards` of one appliance. `warn` is told once of each file that is no card."""

    def __init__(self, named: Sequence[Card], state: Path, warn: Callable[[str], None]) -> None:
        self._named, self._folder, self.warn = named, state / _FOLDER, warn
        self._warned: set[str] = set()
        self.cards = self._read()

    def keys(self) -> set[str]:
        """The admitted keys, as last read."""
        return {card.key for card in self.cards}

    @contextmanager
    def following(self, changed: Callable[[Sequence[Card]], None]) -> Iterator[None]:
        """A block during which the folder is read again and again, and changes are passed on."""
        stop = threading.Event()

        def follow() -> None:
            while not stop.wait(POLL_SECONDS):
                if (cards := self._read()) != self.cards:
                    changed(cards)
                    self.cards = cards

        thread = threading.Thread(target=follow, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()

    def _read(self) -> list[Card]:
        cards = list(self._named)
        for path in sorted(self._folder.glob("*.card")):
            try:
                cards.append(Card.load(path))
            except SentinelError as error:
                if str(error) not in self._warned:
                    self._warned.add(str(error))
                    self.warn(f"a party is not admitted: {error}")
        return cards
