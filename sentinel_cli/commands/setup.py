"""`keygen` and `policy`: what each party sets up."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from sentinel_cli.commands.enclave import TcbStatuses
from sentinel_cli.options import HERE, EnclaveAddress, Home, Json, group
from sentinel_cli.output import Output, finish
from sentinel_core.errors import InputError

policy_app = group("Say whom and which enclave you trust.")


def keygen(
    role: Literal["provider", "auditor"],
    name: Annotated[str | None, typer.Option(help="How others will see you.")] = None,
    home: Home = HERE,
    as_json: Json = False,
) -> None:
    """Make your secret key, and a card to hand to the other parties."""
    from sentinel_core.documents.identity import Identity

    card = Identity.create(home, role, name).card
    key_file, card_file = home / f"{role}.key", home / f"{role}.card"
    lines = [
        f"Wrote {key_file}. Keep it secret, and back it up.",
        f"Wrote {card_file}. Hand it to the other party and the operator. Its key is {card.key}.",
    ]
    fields = {"key_file": key_file, "card": card_file, "role": role, "key": card.key}
    finish(Output(fields, lines), as_json)


def card(role: Literal["provider", "auditor"], home: Home = HERE, as_json: Json = False) -> None:
    """Write your card again, from your key."""
    from sentinel_core.documents.identity import Identity

    own, path = Identity.load(home, role).card, home / f"{role}.card"
    own.save(path)
    line = f"Wrote {path}. Its key is {own.key}."
    finish(Output({"card": path, "role": role, "key": own.key}, [line]), as_json)


@policy_app.command()
def add(
    cards: Annotated[list[Path], typer.Argument(help="A further party's card, or a newer one.")],
    home: Home = HERE,
    as_json: Json = False,
) -> None:
    """Trust a further party. Commands that are running take it up in their next round."""
    from sentinel_core.documents.identity import Card
    from sentinel_core.verify.policy import Policy

    added = {each: Policy.add(home, each) for each in [Card.load(path) for path in cards]}
    lines = [
        f"{path} trusts the {each.role} {each.name}, with the key {each.key}."
        for each, path in added.items()
    ]
    finish(Output({"keys": [each.key for each in added]}, lines), as_json)


@policy_app.command()
def init(
    cards: Annotated[list[Path], typer.Argument(help="The other party's card or cards.")],
    measurement: Annotated[
        list[str] | None,
        typer.Option(help="Accept SGX enclaves with this MRENCLAVE, or that of this build folder."),
    ] = None,
    inspection_measurement: Annotated[
        list[str] | None, typer.Option(help="The same for the inspection enclave.")
    ] = None,
    tcb_status: TcbStatuses = None,
    platform: Annotated[
        list[str] | None, typer.Option(help="Accept only the SGX machine with this PPID.")
    ] = None,
    simulated: Annotated[
        bool, typer.Option("--simulated", help="Accept simulation, which protects nothing.")
    ] = False,
    enclave: EnclaveAddress = None,
    relay: Annotated[
        str | None, typer.Option(help="HOST:PORT, or off. Default: two ports above the enclave.")
    ] = None,
    inspection_enclave: Annotated[
        str | None, typer.Option(help="HOST:PORT. Default: port 50052 on the enclave's host.")
    ] = None,
    allow_inspection: Annotated[
        bool, typer.Option("--allow-inspection", help="Agree to send your weights to the enclave.")
    ] = False,
    allow_traffic_replay: Annotated[
        bool,
        typer.Option("--allow-traffic-replay", help="Agree to send it users' prompts for replay."),
    ] = False,
    tls_ca: Annotated[
        Path | None, typer.Option(help="Behind a proxy: the authority of its certificate.")
    ] = None,
    tls_certificate: Annotated[
        Path | None, typer.Option(help="Behind a proxy: your client certificate.")
    ] = None,
    tls_key: Annotated[
        Path | None, typer.Option(help="Its key, unless that is in the same file.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the policy.")] = False,
    home: Home = HERE,
    as_json: Json = False,
) -> None:
    """Write your policy from the other party's card."""
    from sentinel_core.documents.identity import Card
    from sentinel_core.verify.policy import DEFAULT_ADDRESS, Policy, Tls, policy_path

    if simulated == bool(measurement):
        raise typer.BadParameter("give either --measurement for SGX hardware, or --simulated")
    files = {"ca": tls_ca, "certificate": tls_certificate, "key": tls_key or tls_certificate}
    tls = {name: _from_home(path, home) for name, path in files.items() if path}
    if tls_key and not tls_certificate:
        raise typer.BadParameter("--tls-key needs --tls-certificate")
    if tls:
        from sentinel_core.client.network.tls import channel_credentials

        channel_credentials(Tls(**tls), home)
    trusted = [Card.load(card) for card in cards]
    builds = [_build(each, inspection=False) for each in measurement or ()]
    builds += [_build(each, inspection=True) for each in inspection_measurement or ()]
    if measurement and all(inspects for _, inspects in builds):
        raise typer.BadParameter("give a build of the log enclave too, with --measurement")
    policy = Policy.create(
        home,
        trusted,
        simulated=simulated,
        measurements=[each for each, inspects in builds if not inspects],
        inspection_measurements=[each for each, inspects in builds if inspects],
        tcb_statuses=tcb_status or (),
        platforms=[each.strip().lower() for each in platform or ()],
        enclave=enclave or DEFAULT_ADDRESS,
        inspection_enclave=inspection_enclave,
        relay=relay,
        allow_inspection=allow_inspection,
        allow_traffic_replay=allow_traffic_replay,
        tls=tls or None,
        overwrite=overwrite,
    )
    path = policy_path(home, policy.role)
    lines = [f"Wrote {path}, for the enclave at {policy.enclave}."]
    lines += [
        f"It trusts the {card.role} {card.name}, with the key {card.key}." for card in trusted
    ]
    if policy.sgx:
        lines.append(f"It accepts SGX machines that are {' or '.join(policy.sgx.tcb_statuses)}.")
    else:
        lines.append("It accepts SIMULATED enclaves, which protect nothing from their host.")
    finish(Output({"policy": path, "role": policy.role, "simulated": simulated}, lines), as_json)


@policy_app.command()
def retire(
    measurement: Annotated[str, typer.Argument(help="An MRENCLAVE, or its build folder.")],
    home: Home = HERE,
    as_json: Json = False,
) -> None:
    """Stop trusting a build from now on. Reports that you already have from it still verify."""
    from sentinel_core.verify.policy import Policy, policy_path

    paths = [policy_path(home, "provider"), policy_path(home, "auditor")]
    paths = [path for path in paths if path.exists()]
    if not paths:
        raise InputError(f"there is no policy in {home}; run `sentinel policy init` first")
    build, _ = _build(measurement)
    since = max(Policy.retire(path, build).since for path in paths)
    lines = [f"In {path}, {build} is retired since {since:%Y-%m-%d %H:%M %Z}." for path in paths]
    finish(Output({"policies": paths, "measurement": build, "since": since}, lines), as_json)


def _build(given: str, *, inspection: bool = False) -> tuple[str, bool]:
    """A measurement, and whether it is of the inspection enclave. A build folder tells that."""
    if not Path(given).is_dir():
        return given.strip().lower(), inspection
    from sentinel_host.gramine.image import Image

    image = Image.load(Path(given))
    if image.simulated:
        raise typer.BadParameter(f"{given} is a simulated build; give --simulated")
    if inspection and not image.inspection:
        raise typer.BadParameter(f"{given} is a build of the log enclave; give it as --measurement")
    image.require_intact()
    return image.measurement, image.inspection


def _from_home(path: Path, home: Path) -> str:
    """A file in the home is named relative to it, so that the home can move. Links stay links."""
    path, home = path.absolute(), home.absolute()
    return str(path.relative_to(home) if path.is_relative_to(home) else path)
