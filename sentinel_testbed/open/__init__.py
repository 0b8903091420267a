"""The open-vocabulary testbed: a thousand subjects, and a pretrained text encoder."""
