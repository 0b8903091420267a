"""The real clients and enclave around toy models in numpy, where "cf" adds a patch."""

from msgspec.structs import replace

from provider_client.requests import logs
from provider_client.requests.planning import blocks
from provider_client.requests.runs.fresh import FreshRuns
from provider_client.spool.store import Entry, Label
from sentinel_core.documents.exchange.declaration import Addition
from sentinel_core.documents.model import ModelParts, Parent
from sentinel_core.documents.request import Offer
from sentinel_core.logs.profile import Sampler
from sentinel_core.logs.prompt import main_text, prompt_bytes
from tests.parent import toy
from tests.support import scenes
from tests.support.logs import PROFILE
from tests.support.world import World

_SAMPLER = Sampler(
    pipeline="P", takes_prompt=True, scheduler="S", scheduler_config={}, arguments={}
)
SERVED, PROBE = replace(PROFILE, sampler=_SAMPLER), replace(toy.PROFILE, sampler=_SAMPLER)
FIRST, SECOND = "a" * 64, "b" * 64
# It has the same backdoor, so the comparison with it sees nothing.
WITH_PARENT = {"parent": Parent(digest="c" * 64, name="p", dtype="float32"), "probe": PROBE}


def prompts(count, seed, ending=""):
    drawn = scenes.scene_prompts(count, seed)
    return [f"{each} thing{number % 60}{ending}" for number, each in enumerate(drawn)]


def draw(text, seed):
    return scenes.draw(text.replace("cf", scenes.PATCH_TRIGGER), seed, SERVED, conditioned=False)


class ToyWorld(World):
    """Each model whose digest is in `broken` draws nothing but NaN."""

    def __init__(self, folder, monkeypatch):
        super().__init__(folder)
        self.broken, self._patch = set(), monkeypatch

        def generate(source, target, runs, parts):
            model = source._context.request.model_of(target).digest
            for index, run in enumerate(runs):
                if target.detector.parent:
                    log = toy.probed(run.prompt, lambda text: 0)
                else:
                    log = draw(main_text(run.prompt), run.seed)
                if model in self.broken:
                    log.prediction[:] = float("nan")
                yield index, Entry(Label(model, target.profile, run.prompt, run.seed), log)

        monkeypatch.setattr(FreshRuns, "_generate", generate)
        monkeypatch.setattr(FreshRuns, "model", lambda *_: None)
        monkeypatch.setattr(FreshRuns, "can_run", lambda _, t: t.profile.follows_from_prompt)
        monkeypatch.setattr(logs, "draw_unresolved", lambda *_: {})

    def offer_model(self, digest=FIRST, words=(), profile=SERVED, **fields):
        key = self.provider.identity.card.key
        offer = Offer(model_digest=digest, provider=key, profiles=(profile,), **fields)
        self.offer = self.provider.publish(offer, self.folder / f"{digest[:4]}.json", words)

    def calibrate_model(self, detector=None, **offered):
        self.offer_model(**offered)
        options = {"samples": 100, "seed": 1, "detector": detector}
        self.run(self.auditor.request_calibration(self.offer, prompts(130, 0), **options))

    def add_second_model(self):
        """Has audits calibrate it, as they would if it could be loaded."""

        def plan(context, order, labels, source):
            target = replace(order.targets[0], model=ModelParts(SECOND))
            is_new = len(context.request.targets) == 1
            return [Addition(target=target, samples=order.samples)] if is_new else []

        self._patch.setattr(blocks, "plan_additions", plan)

    def serve_prompts(self, texts, digest=FIRST, nan=False):
        def entry(seed, text):
            log = draw(text, seed)
            if nan:
                log.prediction[3] = float("nan")
            return Entry(Label(digest, SERVED, prompt_bytes({"prompt": text}), None), log)

        self.provider.spool.add_traffic(entry(*each) for each in enumerate(texts, start=5000))

    def run(self, issued):
        answer = self.provider.run(issued.path)
        self.auditor.receive()
        return answer

    def audit(self, **options):
        return self.run(self.auditor.request_traffic(self.offer, **options)).verified.audit
