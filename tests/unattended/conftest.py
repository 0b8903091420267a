"""An appliance with its relay, and parties who pass no file after their cards."""

from itertools import count

import pytest

from auditor_client import Auditor
from enclave.audit.handler import AuditHandler
from enclave.protocol import Enclave
from enclave.runtime.native import native_runtime
from enclave.server import start_server
from provider_client import Provider
from provider_client.spool.store import Entry, Label
from sentinel_core.documents.identity import Identity
from sentinel_core.logs.prompt import prompt_bytes
from sentinel_core.verify.policy import Policy
from sentinel_host.relay import serve_relay
from tests.support.logs import PROFILE, make_logs, prompts_of

NAMES = ("North", "South", "West")


class Site:
    def __init__(self, folder):
        self.folder, self._seeds = folder, count(1)
        auditor = Identity.create(folder / "auditor", "auditor").card
        self.cards = {n: Identity.create(folder / n, "provider", n).card for n in NAMES}
        self.admitted = {auditor.key, *(each.key for each in self.cards.values())}
        enclave = Enclave(native_runtime(folder / "state"), self.admitted, AuditHandler)
        self.server, address = start_server(enclave, "127.0.0.1:0")
        self.relay_address = "127.0.0.1:0"
        self.start_relay()
        where = {"simulated": True, "enclave": address, "relay": self.relay_address}
        Policy.create(folder / "auditor", [self.cards["North"]], **where)
        for name in NAMES:
            Policy.create(folder / name, [auditor], **where)
            Policy.add(folder / "auditor", self.cards[name])
        self.providers = {name: Provider(folder / name) for name in NAMES}

    @property
    def auditor(self):
        return Auditor(self.folder / "auditor")

    def start_relay(self):
        self.relay, self.relay_address = serve_relay(
            self.folder / "relay", self.relay_address, lambda: self.admitted
        )

    def letters(self):
        return list((self.folder / "relay").glob("*/*.letter"))

    def serve(self, name, requests, **options):
        """Synthetic traffic, of a model that is not at hand."""
        seed = next(self._seeds)
        self.providers[name].spool.add_traffic(
            Entry(Label("a" * 64, PROFILE, prompt_bytes({"prompt": prompt}), None), log)
            for prompt, log in zip(
                prompts_of(requests, seed), make_logs(requests, seed, **options), strict=True
            )
        )

    def offer(self, name):
        """Offers synthetic traffic's model, and returns the offer as the auditor has it."""
        self.serve(name, 60)
        provider = self.providers[name]
        assert provider.correspondence.send(provider.describe(name="The secret name")[0])
        self.auditor.correspondence.exchange()
        return self.auditor.correspondence.offers(name)[-1].path

    def ask_for_calibration(self, name):
        options = {"traffic": True, "samples": 60, "detector": "tnc"}
        return self.auditor.request_calibration(self.offer(name), **options)


@pytest.fixture
def site(tmp_path, no_waiting):
    site = Site(tmp_path)
    yield site
    site.server.stop(None)
    site.relay.stop(None)
