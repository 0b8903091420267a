"""How documents name a model: a base with its adapters, and the parent that it was tuned from."""

from typing import Annotated

import msgspec

from sentinel_core.documents.identity import Name
from sentinel_core.encoding import Hex256, Record, encode, sha256
from sentinel_core.limits import LIMITS
from sentinel_core.logs.profile import Dtype


class ModelParts(Record, frozen=True, omit_defaults=True):
    """A base and its active adapters (LoRAs and embeddings), each by the digest of its content."""

    base: Hex256
    adapters: Annotated[tuple[Hex256, ...], msgspec.Meta(max_length=LIMITS.adapters)] = ()

    def __post_init__(self) -> None:
        if list(self.adapters) != sorted(set(self.adapters)):
            raise ValueError("adapters must be sorted and distinct")

    @property
    def digest(self) -> str:
        """The model digest. Without adapters, it is the base's."""
        return sha256(encode(self)) if self.adapters else self.base

    def simpler(self) -> list["ModelParts"]:
        """The base alone, and with each adapter alone: what to try to find the fault."""
        alone = [ModelParts(self.base, (each,)) for each in self.adapters]
        return [each for each in (ModelParts(self.base), *alone) if each != self]


class Parent(Record, frozen=True, kw_only=True):
    """The trusted model that another is compared with. `digest` is of its weights in `dtype`.

    `name` is the provider's word. `checked` says that the auditor had the digest from elsewhere.
    """

    digest: Hex256
    name: Name
    dtype: Dtype
    checked: bool = False
