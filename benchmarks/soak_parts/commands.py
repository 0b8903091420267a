"""Processes to kill. They are forked with their imports done, so that kills land in real work."""

import json
import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from sentinel_cli.main import main

SAMPLING = {"num_inference_steps": 8, "guidance_scale": 3.0}
_CONTEXT = multiprocessing.get_context("forkserver")
_ALWAYS = ["sentinel_cli.main", "sentinel_cli.summary", "auditor_client", "provider_client", "grpc"]
_FOR_MODELS = [
    "provider_client.diffusion.model",
    "diffusers.pipelines.stable_diffusion.pipeline_stable_diffusion",
]


def preload(*, model: bool) -> None:
    _CONTEXT.set_forkserver_preload([*_ALWAYS, *(_FOR_MODELS if model else [])])


class Command:
    def __init__(self, folder: Path, work: Callable[..., None], *arguments: object) -> None:
        self._folder = folder
        for name in ("out", "errors", "generated"):
            (folder / name).write_text("")
        self.process = _CONTEXT.Process(target=_redirected, args=(folder, work, arguments))
        self.process.start()

    @property
    def printed(self) -> dict[str, Any]:
        """Empty if it was killed before it had printed its answer."""
        text = (self._folder / "out").read_text()
        return json.loads(text) if text.endswith("\n") else {}

    @property
    def errors(self) -> str:
        return (self._folder / "errors").read_text()[-2000:]

    @property
    def generated(self) -> set[tuple[bytes, int | None]]:
        lines = (self._folder / "generated").read_text().splitlines()
        return {(bytes.fromhex(prompt), int(seed)) for prompt, seed in map(str.split, lines)}


def sentinel(folder: Path, *arguments: object) -> None:
    main([*map(str, arguments), "--json"])


def sentinel_with_model(folder: Path, *arguments: object) -> None:
    """Notes each prompt and seed that the model is asked for."""
    from provider_client.diffusion.model import Model

    generate = Model.generate

    def noting(model: Model, profile: Any, trials: Sequence[Any], *rest: Any) -> Iterator[Any]:
        with (folder / "generated").open("a") as file:
            file.write("".join(f"{each.prompt_bytes().hex()} {each.seed}\n" for each in trials))
        return generate(model, profile, trials, *rest)

    Model.generate = noting  # type: ignore[assignment, method-assign]
    sentinel(folder, *arguments)


def live_server(folder: Path, home: Path, model: Path, prompts: list[str]) -> None:
    from provider_client import Spool, capture
    from provider_client.diffusion.loading import load_pipeline

    pipe = load_pipeline(str(model))
    with capture(pipe, Spool(home)):
        for prompt in prompts:
            pipe(prompt, output_type="latent", **SAMPLING)
    print(json.dumps({"served": len(prompts)}), flush=True)


def _redirected(folder: Path, work: Callable[..., None], arguments: Sequence[object]) -> None:
    for descriptor, name in [(1, "out"), (2, "errors")]:
        os.dup2(os.open(folder / name, os.O_WRONLY), descriptor)
    work(folder, *arguments)
