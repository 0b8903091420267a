"""What every output made under simulation says. It imports nothing, so that `--help` stays fast."""

SIMULATION_NOTICE = (
    "SIMULATED: no hardware protected this audit; whoever ran the enclave could read or forge it."
)
