"""The limits on what the parties send each other and store."""

from dataclasses import dataclass

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30


@dataclass(frozen=True)
class Limits:
    """Sizes in bytes, times in seconds, and counts."""

    samples: int = 100_000
    # Of an audit of traffic that names no number.
    default_samples: int = 10_000
    min_calibration_prompts: int = 50
    calibration_samples: int = 5_000
    profiles: int = 16
    targets: int = 128
    idle_periods: int = 100
    input_names: int = 32
    adapters: int = 64
    trigger_words: int = 256
    prompt_texts: int = 8
    calls: int = 1_001
    axis_length: int = 262_144
    log_bytes: int = 512 * MIB
    prompt_bytes: int = 64 * KIB
    condition_size: int = 4_096
    header_bytes: int = 512 * KIB
    baseline_bytes: int = 32 * MIB
    baselines_bytes: int = 192 * MIB
    request_bytes: int = 16 * MIB
    parcel_bytes: int = 96 * MIB
    document_bytes: int = 128 * MIB
    weights_bytes: int = 48 * GIB
    model_description_bytes: int = 64 * MIB
    replay_samples: int = 1_000
    chunk_bytes: int = 1 * MIB
    streams: int = 8
    waiting_streams: int = 16
    handshake_seconds: float = 30.0
    crowded_handshake_seconds: float = 2.0
    idle_seconds: float = 120.0
    slowest_bytes_per_second: int = 64 * KIB
    stranger_lines_per_hour: int = 60
    log_line_characters: int = 1_000
    attempts: int = 10
    outbox_reports: int = 1_000
    letter_bytes: int = 32 * MIB
    # From one sender to one reader.
    waiting_letters: int = 500
    waiting_letter_bytes: int = 256 * MIB


LIMITS = Limits()
BUSY = "the enclave is serving as many streams as it can, and its queue is full"
