"""Which models the provider serves, and how to load them. See docs/guides/models.md."""

from provider_client.models.catalogue import Catalogue
from provider_client.models.options import LoadOptions
from provider_client.models.store import ModelStore

__all__ = ["Catalogue", "LoadOptions", "ModelStore"]
