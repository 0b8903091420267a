"""A world with both enclaves, whose provider has agreed to inspections."""

import dataclasses

import torch

from auditor_client import Auditor
from enclave.protocol import Enclave
from enclave.runtime.native import native_runtime
from inspection_enclave.handler import InspectionHandler
from provider_client import Provider, capture
from provider_client.diffusion.model import Model
from provider_client.spool.store import Entry
from sentinel_core.documents.signing import Signed
from sentinel_core.verify.policy import Policy
from sentinel_testbed.prompts import clean_prompts
from tests.support.world import Wire, World


class InspectionWorld(World):
    def __init__(self, folder):
        self.inspection_wire = Wire(None)
        super().__init__(folder)
        Policy.create(
            self.provider.home,
            self.cards[1:],
            simulated=True,
            allow_inspection=True,
            allow_traffic_replay=True,
            overwrite=True,
        )
        runtime, keys = native_runtime(folder / "inspection"), [card.key for card in self.cards]
        self.inspection_wire.enclave = Enclave(runtime, keys, InspectionHandler)
        self.offer = self.provider.home / "offer.json"

    def connect(self, enclave, inspection=None):
        enclaves = {"enclave": enclave, "inspection_enclave": inspection or self.inspection_wire}
        self.provider = Provider(self.folder / "provider", **enclaves)
        self.auditor = Auditor(self.folder / "auditor", **enclaves)

    def offer_and_calibrate(self, model, detector="tnc", encoder=None, **call):
        self.model, self.call = model, call
        _, offer = self.provider.describe(model, encoder=encoder, **call)
        prompts = clean_prompts(50, 3) if offer.profiles[0].sampler.takes_prompt else None
        issued = self.auditor.request_calibration(
            self.offer, prompts, samples=50, detector=detector, seed=1
        )
        self.provider.run(issued.path, model)
        self.auditor.receive()

    def audit(self, prompts, forge=None, samples=None):
        """`forge` gets the request's profile and trials, and gives the logs to submit."""
        issued = self.auditor.request_challenge(self.offer, prompts, samples=samples, seed=2)
        if forge:
            digest = Signed.load(issued.path).digest
            profile, trials = issued.request.profiles[0], issued.request.trials
            honest = dict(Model(self.model).generate(profile, trials, profile.calls))
            for position, log in enumerate(forge(profile, trials)):
                entry = Entry(honest[position].label, dataclasses.replace(log, condition=None))
                self.provider.spool.write(self.provider.spool.request_path(digest, position), entry)
        return self.provider.run(issued.path, self.model).path

    def audit_calls(self, *calls):
        with capture(self.model, self.provider.spool), torch.random.fork_rng():
            torch.manual_seed(5)
            for call in calls:
                self.model(**self.call | call)
        issued = self.auditor.request_traffic(self.offer)
        return self.provider.run(issued.path, self.model).path

    def replay(self, report, **options):
        issued = self.auditor.request_inspection(self.offer, report, scan=False, **options)
        return self.provider.run(issued.path, self.model)


def logs_from(pipe, profile, trials):
    made = dict(Model(pipe).generate(profile, trials, profile.calls))
    return [made[position].log for position in range(len(trials))]
