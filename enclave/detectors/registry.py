"""From a request's settings to the detector that they name."""

from typing import assert_never

from enclave.detectors.base import Detector
from enclave.detectors.parent.detector import ParentDetector
from enclave.detectors.tiles.detector import TilesDetector
from enclave.detectors.tnc import TncDetector
from sentinel_core.documents.detectors import DetectorSettings
from sentinel_core.errors import InputError
from sentinel_core.logs.profile import Profile


def make_detector(settings: DetectorSettings, profile: Profile) -> Detector:
    """The detector for one profile. A revision from a later release is refused, never misread."""
    if settings.revision > settings.traits.revision:
        raise InputError(
            f"this needs revision {settings.revision} of the detector {settings.name}, and this "
            f"release has revision {settings.traits.revision}; upgrade Backdoor Sentinel here"
        )
    profile.require_window()
    match settings.name:
        case "parent":
            return ParentDetector(profile, settings.false_alarm_rate)
        case "tiles":
            return TilesDetector(settings, profile)
        case "tnc":
            return TncDetector(profile)
        case _:
            assert_never(settings.name)
