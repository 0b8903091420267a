"""Files that people write or save."""

from contextlib import suppress

import numpy as np
from msgspec.structs import replace
from safetensors.numpy import load, save

from fuzz.targets import Target
from sentinel_core.client.inputs.prompt_list import read_prompts
from sentinel_core.client.inputs.trajectory_file import TrajectoryFile, write_trajectory_file
from sentinel_core.documents.identity import Card, Identity
from sentinel_core.errors import InputError
from sentinel_core.logs.log import Log
from sentinel_core.verify.policy import Policy, policy_path
from sentinel_host.gramine.image import Image, read_manifest
from sentinel_host.gramine.lint import require_secure
from sentinel_host.gramine.template import BuildSettings, render_manifest
from tests.support.logs import make_logs, profile_of


def _from_file(path, read):
    path.touch(mode=0o600)

    def parse(data):
        # Truncating a file to nothing makes some file systems sync it.
        with path.open("r+b") as file:
            file.write(data)
            file.truncate()
        return read(path)

    return parse


def prompt_text(folder):
    seeds = ["\ufeffprompt\r\na boot\u200b\r\n\r\n a bag", "Prompt\tSeed\na boot\t7\n"]
    return Target(_from_file(folder / "prompts.txt", read_prompts), list(map(str.encode, seeds)))


def prompt_table(folder):
    seeds = [
        b'title\r\nPrompt;Negative prompt;Seed\r\n"a; ""b""";dull;42.0\r\n;;\r\n',
        b'id, caption\n1, "two\nlines"\n',
        b'text\tseed\n"a quote\t1\n',
    ]
    return Target(_from_file(folder / "prompts.csv", read_prompts), seeds)


def prompt_json(folder):
    seeds = [b'{"Prompt": "a boot", "seed": 7, "negative_prompt": "dull"}', b'"a"\n{"text": "b"}']
    return Target(_from_file(folder / "prompts.jsonl", read_prompts), seeds, "json")


def policy(folder):
    provider, auditor = (Identity.create(folder, role).card for role in ("provider", "auditor"))
    tls = {"ca": "ca.pem", "certificate": "own.pem", "key": "own.key"}
    pins = {"measurements": ["5e" * 32], "inspection_measurements": ["6f" * 32]}
    Policy.create(folder, [provider], platforms=["91" * 16], tls=tls, **pins)
    Policy.create(folder, [auditor], simulated=True)
    Policy.retire(policy_path(folder, "auditor"), "5e" * 32)
    seeds = [policy_path(folder, role).read_bytes() for role in ("provider", "auditor")]

    def read(path):
        loaded = Policy.load(path)
        return loaded.inspection_address, loaded.names(loaded.role)

    return Target(_from_file(folder / "policy.toml", read), seeds, "toml")


def key_and_card(folder):
    Identity.create(folder, "auditor")
    seeds = [(folder / name).read_bytes() for name in ("auditor.key", "auditor.card")]

    def read(path):
        with suppress(InputError):
            return Card.load(path)
        return Identity.load(folder, "auditor").card

    return Target(_from_file(folder / "auditor.key", read), seeds, "json")


def trajectories(folder):
    path, seeds = folder / "logs.safetensors", []
    for dtype in ("float32", "float16"):
        profile = replace(profile_of(steps=4, shape=(2, 2)), dtype=dtype)
        logs = [
            Log(log.prediction, log.sample, log.sample[0, 0]) for log in make_logs(2, 0, profile)
        ]
        write_trajectory_file(path, profile, logs)
        seeds.append(path.read_bytes())
    # With one byte to a value, a change of type alone can reach those that numpy lacks.
    narrow = load(seeds[0]) | {"alpha": np.ones(3, "u1"), "condition": np.ones((2, 2), "u1")}
    seeds.append(save(narrow, {"prediction_type": "flow"}))
    parse = _from_file(path, lambda path: list(TrajectoryFile(path).logs()))
    return Target(parse, seeds, "safetensors")


def manifest(folder):
    def rendered(runtime, inspection):
        settings = BuildSettings(runtime=runtime, version=1, memory_gib=4, inspection=inspection)
        lines = render_manifest(settings, "ab" * 32).splitlines()
        return "\n".join(line for line in lines if not line.startswith("#")).encode()

    def read(path):
        if b"gramine-direct" in path.read_bytes():
            return Image.load(folder).measurement
        return require_secure(read_manifest(path))

    seeds = [rendered("gramine-sgx", True), rendered("gramine-direct", False)]
    return Target(_from_file(folder / "enclave.manifest", read), seeds, "toml")
