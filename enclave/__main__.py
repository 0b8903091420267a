"""The log enclave's process."""

import sys

from enclave.auditing import Auditing
from enclave.hosting import serve_host

if __name__ == "__main__":
    sys.exit(serve_host(sys.argv[1:], Auditing))
