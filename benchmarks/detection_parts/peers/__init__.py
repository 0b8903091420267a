"""Other published detectors of triggered prompts. In each, a higher score is more suspect."""
