"""`sentinel provider`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from sentinel_cli.commands import disclosure, plot, repair, scan
from sentinel_cli.options import (
    HERE,
    Device,
    EnclaveAddress,
    Home,
    Json,
    ModelLocation,
    given_only,
    group,
)
from sentinel_cli.output import SUSPECT, Output, finish, note, progress_bars
from sentinel_cli.rounds import HookCommand, Interval, Once, hook_of, repeat
from sentinel_core.errors import InputError

if TYPE_CHECKING:
    from provider_client import Answer

app = group("Offer a model for audit, and answer requests.")
RequestFile = Annotated[
    Path | None, typer.Argument(help="A request. Default: the latest in the home that waits.")
]
ParentLocation = Annotated[
    str | None, typer.Option(help="Where the parent is now. Default: as described.")
]
Precision = Annotated[
    Literal["float32", "float16", "bfloat16"] | None,
    typer.Option(help="The precision that you serve it in. Default: the last, or float32."),
]
Vae = Annotated[str | None, typer.Option(help="Another VAE that you serve it with.")]
Variant = Annotated[
    str | None, typer.Option(help="Which of its weight files to load, such as fp16.")
]
PipelineClass = Annotated[str | None, typer.Option(help="The class that you serve it as.")]
Config = Annotated[
    str | None, typer.Option(help="For a single file: a model with its configs and tokenizers.")
]
Offload = Annotated[
    bool, typer.Option("--offload", help="Keep only the network at work on the device.")
]


@app.command()
def describe(
    model: Annotated[
        str | None, typer.Argument(help="A hub name, folder or file. Default: the traffic's.")
    ] = None,
    parent: Annotated[
        str | None,
        typer.Option(
            help="The public model that it was tuned from, or `none`. Audits see far more."
        ),
    ] = None,
    trigger_words: Annotated[
        str, typer.Option(help="Its honest trigger words, with commas between them.")
    ] = "",
    steps: Annotated[int | None, typer.Option(min=1, help="Sampling steps.")] = None,
    guidance: Annotated[float | None, typer.Option(help="Guidance scale.")] = None,
    scheduler: Annotated[str | None, typer.Option(help="Such as ddim, ddpm or euler.")] = None,
    height: Annotated[int | None, typer.Option(min=1)] = None,
    width: Annotated[int | None, typer.Option(min=1)] = None,
    dtype: Precision = None,
    encoder: Annotated[
        str | None,
        typer.Option(help="Embeds prompts: a hub name, a folder or `none`. Default: MiniLM."),
    ] = None,
    lora: Annotated[
        list[str] | None, typer.Option(help="A LoRA that you serve it with. May be repeated.")
    ] = None,
    embedding: Annotated[
        list[str] | None, typer.Option(help="A textual inversion, as FILE or WORD=FILE.")
    ] = None,
    vae: Vae = None,
    variant: Variant = None,
    pipeline: PipelineClass = None,
    config: Config = None,
    offload: Offload = False,
    device: Device = None,
    name: Annotated[str | None, typer.Option(help="For people. Default: its folder's.")] = None,
    out: Annotated[
        Path | None, typer.Option(help="Write it here, and do not send it. Default: offer.json.")
    ] = None,
    home: Home = HERE,
    as_json: Json = False,
) -> None:
    """Write a signed offer of your model and its sampling settings."""
    from provider_client import Provider
    from sentinel_core.verify.policy import policy_path

    call = given_only(
        num_inference_steps=steps,
        guidance_scale=guidance,
        scheduler=scheduler,
        height=height,
        width=width,
        dtype=dtype,
        loras=lora,
        embeddings=embedding,
        vae=vae,
        variant=variant,
        pipeline=pipeline,
        config=config,
        offload=offload,
    )
    if encoder:
        call["encoder"] = None if encoder.lower() == "none" else encoder
    provider = Provider(home)
    path, offer = provider.describe(
        model,
        out=out,
        name=name,
        parent=False if parent and parent.lower() == "none" else parent,
        trigger_words=trigger_words,
        device=device,
        **call,
    )
    profiles = [str(profile) for profile in offer.profiles]
    has_policy = policy_path(home, "provider").exists()
    posted = out is None and has_policy and provider.correspondence.send(path)
    lines = [f"Wrote {path} for model {offer.model_digest[:16]}. {_whereabouts(posted)}"]
    lines += [f"  profile {i}: {profile}" for i, profile in enumerate(profiles, start=1)]
    if offer.parent:
        lines.append(f"  parent {offer.parent.name}, with the digest {offer.parent.digest}")
    if offer.trigger_words:
        words = ", ".join(provider.ledger.trigger_words(offer.model_digest))
        lines.append(f"  declared trigger words, which no audit will check: {words}")
    fields = {
        "offer": path,
        "model_digest": offer.model_digest,
        "profiles": profiles,
        "parent": offer.parent and offer.parent.digest,
        "trigger_words": offer.trigger_words,
    }
    finish(Output(fields, lines), as_json)


def _answer_command(method: str) -> Callable[..., None]:
    def command(
        request: RequestFile = None,
        model: ModelLocation = None,
        parent: ParentLocation = None,
        batch_size: Annotated[
            int | None, typer.Option(min=1, help="Default: from the size of the latents.")
        ] = None,
        device: Device = None,
        enclave: EnclaveAddress = None,
        follow: Annotated[
            bool,
            typer.Option("--follow", help="Keep answering what comes.", hidden=method != "run"),
        ] = False,
        repairs: Annotated[
            bool,
            typer.Option(
                "--repair", help="With --follow: also repair findings.", hidden=method != "run"
            ),
        ] = False,
        hook: HookCommand = None,
        interval: Interval = 60,
        once: Once = False,
        home: Home = HERE,
        as_json: Json = False,
    ) -> None:
        from provider_client import Provider, follow_once
        from provider_client.requests.pending import waiting_request
        from provider_client.requests.runs.sharding import launched_group
        from sentinel_core.documents.report import outcome_of

        if (follow and (request or method != "run")) or (not follow and (repairs or hook or once)):
            raise typer.BadParameter(
                "--repair, --hook and --once go with `run --follow`, which takes no request"
            )
        if follow:
            options = given_only(model=model, parent=parent, batch_size=batch_size, device=device)
            provider, tell, names = Provider(home, enclave=enclave), hook_of(hook), []

            def one_round() -> None:
                for each in follow_once(provider, repair=repairs, announce=tell, **options):
                    names.append(each.verified.request.name)
                    note(f"answered {names[-1]}: {outcome_of(each.verified.report.result)}")

            repeat(one_round, interval, once=once)
            finish(Output({"answered": names}, [f"Answered {len(names)} requests."]), as_json)
        # Before the group meets, so that all of it finds the same request waiting.
        request = request or waiting_request(Provider(home))
        with launched_group() as group:
            provider = Provider(home, enclave=enclave, inspection_enclave=enclave)
            if group and not group.leads:
                provider.assist(
                    request, model, group=group, parent=parent, batch_size=batch_size, device=device
                )
                return
            answer = partial(provider.run, group=group) if method == "run" else provider.submit
            with progress_bars() as progress:
                given = answer(
                    request,
                    model,
                    parent=parent,
                    batch_size=batch_size,
                    device=device,
                    progress=progress,
                )
        finish(_with_private_side(given), as_json)

    return command


app.command("run", help="Answer any request, generating the logs that it asks for.")(
    _answer_command("run")
)
app.command("submit", help="Answer a request from the logs in the spool.")(
    _answer_command("submit")
)


@app.command()
def decline(
    request: Annotated[Path, typer.Argument(help="The request's file.")],
    why: Annotated[str, typer.Option(help="The auditor sees this.")],
    home: Home = HERE,
    as_json: Json = False,
) -> None:
    """Tell the auditor that you will not answer a request."""
    from provider_client import Provider

    path, posted = Provider(home).correspondence.decline(request, why)
    line = f"Wrote {path}. {_whereabouts(posted)}"
    finish(Output({"notice": path, "posted": posted}, [line]), as_json)


@app.command()
def send(
    file: Annotated[Path, typer.Argument(help="An offer, or a disclosure.")],
    home: Home = HERE,
    as_json: Json = False,
) -> None:
    """Send a file of yours to the auditor, through the appliance's relay."""
    from provider_client import Provider

    correspondence = Provider(home).correspondence
    if not correspondence.send(file):
        # Raises the cause, if that lies with the relay.
        correspondence.exchange()
        raise InputError(
            "the file was not posted: the policy has no relay, or an auditor's card is too old to "
            "take letters. Get a new card from the auditor, and run `sentinel policy add CARD`"
        )
    finish(Output({"posted": True}, [_whereabouts(True)]), as_json)


def _whereabouts(posted: bool) -> str:
    return "The relay has it for the auditor." if posted else "Send it to the auditor."


@app.command("import")
def import_file(
    file: Annotated[Path, typer.Argument(help="A list of requests, or a trajectory file.")],
    model: Annotated[
        str | None, typer.Option(help="For a list: the model of the rows that name none.")
    ] = None,
    folder: Annotated[
        Path | None,
        typer.Option(help="For a list: where its models and LoRAs are. Default: beside it."),
    ] = None,
    dtype: Precision = None,
    vae: Vae = None,
    variant: Variant = None,
    pipeline: PipelineClass = None,
    config: Config = None,
    offload: Offload = False,
    weights: Annotated[
        Path | None, typer.Option(help="For trajectories of traffic: the model's file or folder.")
    ] = None,
    prompts: Annotated[
        Path | None, typer.Option(help="With --weights: the prompts, one for each trajectory.")
    ] = None,
    request: Annotated[
        Path | None, typer.Option(help="The trajectories answer this request's prompts, in order.")
    ] = None,
    home: Home = HERE,
    as_json: Json = False,
) -> None:
    """Add the requests or the logs of a server without diffusers to the spool."""
    from provider_client import LoadOptions, Provider

    options = LoadOptions(
        dtype=dtype, vae=vae, variant=variant, pipeline=pipeline, config=config, offload=offload
    )
    if not (weights or prompts or request) and file.suffix.lower() != ".safetensors":
        count = Provider(home).import_requests(file, model=model, folder=folder, options=options)
        finish(Output({"imported": count}, [f"Imported {count} requests."]), as_json)
    if model or folder or options != LoadOptions():
        raise typer.BadParameter(
            "--model, --folder and the load options are for a list of requests, which takes no "
            "--weights, --prompts or --request"
        )
    if request and not (weights or prompts):
        count = Provider(home).import_answer(file, request=request)
    elif weights and not request:
        count = Provider(home).import_traffic(file, weights=weights, prompts=prompts)
    else:
        raise typer.BadParameter("give either --weights for traffic, or --request alone")
    finish(Output({"imported": count}, [f"Imported {count} logs."]), as_json)


app.command()(scan.scan)
app.command()(plot.plot)
app.command()(disclosure.disclose)
app.command()(repair.locate)
app.command()(repair.detox)
app.command()(repair.watch)


def _with_private_side(answer: "Answer") -> Output:
    from sentinel_cli.summary import LISTED_FLAGS, summarise
    from sentinel_core.documents.report import Audit

    result = summarise(answer.verified, answer.path)
    prompts = {each.position: each.text for each in answer.flagged if each.text is not None}
    for flagged in result.fields.get("flagged", ()):
        flagged["prompt"] = prompts.get(flagged["sample"])
    if answer.trigger_picture:
        result.fields["trigger_picture"] = answer.trigger_picture
        result.lines.append(f"Only you can see the reversed trigger: {answer.trigger_picture}")
    if isinstance(answer.verified.report.result, Audit):
        unresolved = answer.verified.audit.with_confirmation("unresolved")[:LISTED_FLAGS]
        result.fields["unresolved_pictures"] = list(answer.pictures.values())
        for position in unresolved:
            line = f"Only you can see the prompt of sample {position}: {prompts.get(position)}"
            picture = answer.pictures.get(position)
            result.lines.append(f"{line} (its pictures: {picture})" if picture else line)
    if result.code == SUSPECT and prompts:
        findings = [i for i in answer.verified.audit.findings() if i in prompts][:LISTED_FLAGS]
        result.lines.extend(
            f"Only you can see the prompt of sample {i}: {prompts[i]}" for i in findings
        )
    return result
