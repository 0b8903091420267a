"""The detectors. A provider may run them too, for checks on its own machine."""
