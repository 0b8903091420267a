"""`sentinel auditor request`."""

import re
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from sentinel_cli.options import (
    HERE,
    Detector,
    FalseAlarmRate,
    Home,
    Json,
    ScanReference,
    Short,
    given_only,
    group,
)
from sentinel_cli.output import Output, finish
from sentinel_core.errors import InputError

if TYPE_CHECKING:
    from auditor_client import Issued
    from sentinel_core.documents.request import Offer

app = group("Sign a request, to send to the provider.")


def _moment(text: str) -> datetime:
    try:
        moment = datetime.fromisoformat(text.strip())
    except ValueError:
        raise typer.BadParameter(f"{text!r} is not like 2027-01-31 or 2027-01-31T09:30") from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


OfferFile = Annotated[
    Path | None,
    typer.Argument(help="An offer. Default: offer.json in the home, or the provider's latest."),
]
ProviderName = Annotated[str | None, typer.Option(help="A provider's name in your policy.")]
Prompts = Annotated[Path | None, typer.Option(help="A prompt list: text, a table or JSON.")]
ProfileNumber = Annotated[
    int | None, typer.Option(help="Which of the offer's profiles, counted from 1.")
]
Moment = Annotated[
    datetime | None,
    typer.Option(parser=_moment, metavar="TIME", help="ISO 8601; UTC unless it names a zone."),
]
Days = Annotated[float | None, typer.Option(help="Time to answer. Default: 7.")]
Coverage = Annotated[
    float | None,
    typer.Option(
        help="The share that must be checked for `clean`. Default: 0.95; 1 in a challenge."
    ),
]


@app.command()
def calibrate(
    offer: OfferFile = None,
    prompts: Prompts = None,
    traffic: Annotated[
        bool, typer.Option("--traffic", help="Use a random sample of traffic, not prompts.")
    ] = False,
    samples: Annotated[int | None, typer.Option(help="Default: 500.")] = None,
    profile: ProfileNumber = None,
    detector: Detector = None,
    false_alarm_rate: FalseAlarmRate = None,
    short: Short = False,
    parent: Annotated[
        str | None,
        typer.Option(help="Check the offer's parent against these public weights, or this digest."),
    ] = None,
    since: Moment = None,
    until: Moment = None,
    days: Days = None,
    provider: ProviderName = None,
    home: Home = HERE,
    as_json: Json = False,
) -> None:
    """Ask for a baseline of clean behaviour. Every audit needs one.

    Without --prompts or --traffic, this repeats your last calibration of this provider on prompts.
    """
    from auditor_client import Auditor

    given = given_only(
        prompts=prompts,
        samples=samples,
        detector=detector,
        false_alarm_rate=false_alarm_rate,
        short=short or None,
        profile=profile,
        days=days,
    )
    auditor, offer = Auditor(home), _offer(offer, provider, home)
    if parent:
        given["parent"] = _parent_digest(parent, auditor.open_offer(offer))
    ask = auditor.request_calibration if prompts or traffic else auditor.repeat_calibration
    issued = ask(offer, traffic=traffic, since=since, until=until, **given)
    finish(_announce(issued), as_json)


@app.command()
def challenge(
    offer: OfferFile = None,
    prompts: Prompts = None,
    samples: Annotated[int | None, typer.Option(help="Default: each prompt once.")] = None,
    profile: ProfileNumber = None,
    min_coverage: Coverage = None,
    days: Days = None,
    provider: ProviderName = None,
    home: Home = HERE,
    as_json: Json = False,
) -> None:
    """Ask for an audit of your own prompts."""
    from auditor_client import Auditor

    given = given_only(min_coverage=min_coverage, days=days)
    issued = Auditor(home).request_challenge(
        _offer(offer, provider, home), prompts, samples=samples, profile=profile, **given
    )
    finish(_announce(issued), as_json)


@app.command()
def traffic(
    offer: OfferFile = None,
    samples: Annotated[
        int | None, typer.Option(help="A random sample of this size. Default: up to 10,000.")
    ] = None,
    since: Moment = None,
    until: Moment = None,
    every: Annotated[
        str | None,
        typer.Option(help="Have `auditor watch` ask again and again: such as 1d or 12h, or never."),
    ] = None,
    min_coverage: Coverage = None,
    days: Days = None,
    provider: ProviderName = None,
    home: Home = HERE,
    as_json: Json = False,
) -> None:
    """Ask for an audit of real requests: by default, of all that no audit has checked yet."""
    from auditor_client import Auditor

    given = given_only(min_coverage=min_coverage, days=days)
    if every is not None:
        if since or until:
            raise typer.BadParameter("a standing request takes no --since or --until")
        auditor, interval = Auditor(home), _interval(every)
        whose = auditor.open_offer(offer).provider if offer else provider
        auditor.correspondence.order_traffic(
            interval, whose, **given, **given_only(samples=samples)
        )
        what = f"an audit of traffic every {every.strip()}" if interval else "no audit"
        line = f"`sentinel auditor watch` asks {'that' if whose else 'each'} provider for {what}."
        seconds = interval and interval.total_seconds()
        finish(Output({"every_seconds": seconds, "provider": whose}, [line]), as_json)
    issued = Auditor(home).request_traffic(
        _offer(offer, provider, home), samples=samples, since=since, until=until, **given
    )
    finish(_announce(issued), as_json)


@app.command()
def reaudit(
    offer: OfferFile = None,
    report: Annotated[
        Path | None, typer.Argument(help="The `suspect` report. Default: the latest open finding.")
    ] = None,
    days: Days = None,
    provider: ProviderName = None,
    home: Home = HERE,
    as_json: Json = False,
) -> None:
    """Ask whether repaired weights still show a finding. They need a baseline of their own."""
    from auditor_client import Auditor

    auditor, offer = Auditor(home), _offer(offer, provider, home)
    finish(_announce(auditor.request_reaudit(offer, report, **given_only(days=days))), as_json)


@app.command()
def inspect(
    offer: OfferFile = None,
    report: Annotated[Path | None, typer.Argument(help="The report whose logs to replay.")] = None,
    replay: Annotated[
        bool, typer.Option("--replay", help="Replay the latest audit of the offered weights.")
    ] = False,
    scan: Annotated[
        bool | None,
        typer.Option(help="Whether to scan. Default: yes, but beside a replay only once."),
    ] = None,
    method: Annotated[
        Literal["default", "paper"], typer.Option(help="`paper` is TERD's full schedule.")
    ] = "default",
    rule: Annotated[
        Literal["three-sigma", "classifier"], typer.Option(help="How the reference decides.")
    ] = "three-sigma",
    reference: ScanReference = None,
    samples: Annotated[int | None, typer.Option(help="Logs to replay. Default: 128.")] = None,
    steps: Annotated[
        int | None, typer.Option(help="Steps to recompute in each log. Default: 6 or more.")
    ] = None,
    trial: Annotated[
        list[int] | None, typer.Option(help="Replay the trial with this sample number for certain.")
    ] = None,
    autocast: Annotated[
        Literal["float16", "bfloat16"] | None,
        typer.Option(help="Allow for the rounding of a provider who serves under autocast."),
    ] = None,
    profile: ProfileNumber = None,
    days: Days = None,
    provider: ProviderName = None,
    home: Home = HERE,
    as_json: Json = False,
) -> None:
    """Ask for the checks that need the weights: a scan for a noise trigger, and replay."""
    from auditor_client import Auditor

    auditor, offer = Auditor(home), _offer(offer, provider, home)
    if not (report or replay) and (samples, steps) != (None, None):
        raise typer.BadParameter("--samples and --steps need --replay or a report")
    issued = auditor.request_inspection(
        offer,
        report,
        replay=replay,
        scan=scan,
        method=method,
        rule=rule,
        reference=reference,
        trials=trial or (),
        autocast=autocast,
        profile=profile,
        **given_only(samples=samples, steps=steps, days=days),
    )
    finish(_announce(issued), as_json)


def _parent_digest(given: str, offer: "Offer") -> str:
    if re.fullmatch("[0-9a-f]{64}", given.strip().lower()) or offer.parent is None:
        return given
    from provider_client import digest_of_model

    return digest_of_model(given, dtype=offer.parent.dtype)


def _offer(given: Path | None, provider: str | None, home: Path) -> Path:
    from auditor_client import Auditor

    if given or (provider is None and (home / "offer.json").exists()):
        return given or home / "offer.json"
    correspondence = Auditor(home).correspondence
    correspondence.exchange(quietly=True)
    if offers := correspondence.offers(provider):
        return offers[-1].path
    raise InputError(
        f"there is no {home / 'offer.json'}, and no offer has come through the relay; the provider "
        "makes one with `sentinel provider describe`"
    )


def _interval(text: str) -> timedelta | None:
    if (text := text.strip().lower()) == "never":
        return None
    if not (found := re.fullmatch(r"([0-9]{1,4}) ?(h|d|w)", text)):
        raise typer.BadParameter(f"--every: {text!r} is not like 12h, 1d, 2w or never")
    return int(found[1]) * timedelta(hours={"h": 1, "d": 24, "w": 168}[found[2]])


def _announce(issued: "Issued") -> Output:
    request = issued.request
    covers = f"{request.samples} samples"
    if order := request.inspection:
        parts = ["a scan of the weights"] if order.scan else []
        if order.replay:
            parts.append(
                f"a replay of up to {order.replay.samples} logs and of every dismissed flag"
            )
        covers = " and ".join(parts)
    if request.period:
        traffic = f"the traffic until {request.period.until:%Y-%m-%d %H:%M %Z}"
        covers = f"{covers} of {traffic}" if request.samples else traffic
    lines = [
        f"Wrote {issued.path}: {covers}, due {request.deadline:%Y-%m-%d %H:%M %Z}.",
        ("The relay has it for" if issued.posted else "Send it to")
        + " the provider, who answers it with `sentinel provider run`.",
    ]
    if any(target.detector.has_own_encoder for target in request.targets):
        lines.append(
            "The provider's prompt encoder is not the stock one, and could hide a backdoor from "
            "the detector tiles. Ask which one it is."
        )
    own = request.targets[:1]
    if any(
        t.detector.traits.uses_encoder and t.profile.follows_from_prompt and not t.detector.encoder
        for t in own
    ):
        lines.append(
            "The offer has no prompt encoder, so the detector tiles cannot notice that a "
            "picture differs from its prompt."
        )
    fields = {
        "request": issued.path,
        "name": request.name,
        "kind": request.kind,
        "samples": request.samples,
        "deadline": request.deadline,
    }
    return Output(fields, lines)
