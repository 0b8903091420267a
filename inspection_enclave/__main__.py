"""The inspection enclave's process."""

import os
import sys

import torch

import inspection_enclave
import sentinel_diffusion
from enclave.runtime.main import serve_host
from inspection_enclave.handler import InspectionHandler

_MAX_THREADS = 32

if __name__ == "__main__":
    # The host reads this stream, and native libraries print their inputs to it when they fail.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    # The manifest bounds the threads, whatever the host has of cores.
    torch.set_num_threads(min(_MAX_THREADS, torch.get_num_threads()))
    # One inspection runs at a time. The others wait their turn before they send any weights.
    sys.exit(
        serve_host(
            sys.argv[1:], InspectionHandler, (inspection_enclave, sentinel_diffusion), exchanges=1
        )
    )
