"""Works through a confirmation as a provider does."""


def examine(confirmer, parameters, prompt, features_of, audited=1000):
    """The ruling and how many runs it took. `features_of` takes a list of planned runs."""
    runs, known = confirmer.runs(prompt), {}
    while (ruling := confirmer.rule(parameters, prompt, known, audited)).needs:
        assert known.keys().isdisjoint(ruling.needs)
        made = features_of([runs[at] for at in ruling.needs])
        known |= dict(zip(ruling.needs, made, strict=True))
    return ruling, len(known)


def outcome(ruling):
    if ruling.last_step is not None:
        return "confirmed"
    return "unresolved" if ruling.unresolved else "dismissed"
