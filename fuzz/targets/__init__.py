"""A target is a function from a scratch folder to a parser and examples of what it accepts."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module

_BY_MODULE = {
    "files": "prompt_text prompt_table prompt_json policy key_and_card trajectories manifest",
    "documents": "envelope statement offer request bundle result evidence baseline host_lines "
    "prompt trigger references declaration opening",
    "streams": "stream_parts log_stream calibration_stream addition_stream confirmation_stream "
    "spool_entry",
    "relay": "relay_call letter",
    "inspection": "model_description model_shard adapter replay_stream",
}
MODULES = {name: module for module, names in _BY_MODULE.items() for name in names.split()}


@dataclass(frozen=True)
class Target:
    parse: Callable[[bytes], object]
    seeds: list[bytes]
    syntax: str | None = None


def prepare(name, folder):
    """Imports late, so that the fuzzer can instrument what the target uses."""
    return getattr(import_module(f"fuzz.targets.{MODULES[name]}"), name)(folder)
