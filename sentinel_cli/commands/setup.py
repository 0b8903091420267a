"""`keygen` and `policy init`: what each party does once."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from sentinel_cli.commands.enclave import TcbStatuses
from sentinel_cli.options import HERE, EnclaveAddress, Home, Json, group
from sentinel_cli.output import Output, finish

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


@policy_app.command()
def init(
    cards: Annotated[list[Path], typer.Argument(help="The other party's card or cards.")],
    measurement: Annotated[
        list[str] | None,
        typer.Option(help="Accept SGX enclaves with this MRENCLAVE, or that of this build folder."),
    ] = None,
    tcb_status: TcbStatuses = None,
    platform: Annotated[
        list[str] | None, typer.Option(help="Accept only the SGX machine with this PPID.")
    ] = None,
    simulated: Annotated[
        bool, typer.Option("--simulated", help="Accept simulation, which protects nothing.")
    ] = False,
    enclave: EnclaveAddress = None,
    inspection_enclave: Annotated[
        str | None, typer.Option(help="HOST:PORT. Default: port 50052 on the enclave's host.")
    ] = None,
    allow_inspection: Annotated[
        bool, typer.Option("--allow-inspection", help="Agree to send your weights to the enclave.")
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
        from sentinel_core.client.tls import channel_credentials

        channel_credentials(Tls(**tls), home)
    trusted = [Card.load(card) for card in cards]
    policy = Policy.create(
        home,
        trusted,
        simulated=simulated,
        measurements=[_measurement(each) for each in measurement or ()],
        tcb_statuses=tcb_status or (),
        platforms=[each.strip().lower() for each in platform or ()],
        enclave=enclave or DEFAULT_ADDRESS,
        inspection_enclave=inspection_enclave,
        allow_inspection=allow_inspection,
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


def _measurement(given: str) -> str:
    if not Path(given).is_dir():
        return given.strip().lower()
    from sentinel_host.gramine.image import Image

    image = Image.load(Path(given))
    if image.simulated:
        raise typer.BadParameter(f"{given} is a simulated build; give --simulated")
    image.require_intact()
    return image.measurement


def _from_home(path: Path, home: Path) -> str:
    """A file in the home is named relative to it, so that the home can move. Links stay links."""
    path, home = path.absolute(), home.absolute()
    return str(path.relative_to(home) if path.is_relative_to(home) else path)
