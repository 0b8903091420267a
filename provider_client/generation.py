"""Makes the logs of a request's prompts that the spool still lacks."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from provider_client.spool import Spool
from provider_client.submission import Submission
from sentinel_core.progress import Progress

if TYPE_CHECKING:
    from provider_client.diffusion.model import Model


def generate_trials(
    submission: Submission,
    spool: Spool,
    load_model: Callable[[], "Model"],
    batch_size: int | None,
    progress: Progress,
) -> None:
    missing, trials = submission.missing_trials(), submission.request.trials
    if not missing:
        return
    made = load_model().generate(
        submission.request.targets[0].profile,
        [trials[position] for position in missing],
        submission.extents[0].calls,
        batch_size,
    )
    done_before = len(trials) - len(missing)
    progress("Generating", done_before, len(trials))
    for done, (index, entry) in enumerate(made, start=done_before + 1):
        spool.write(submission.trial_path(missing[index]), entry)
        progress("Generating", done, len(trials))
