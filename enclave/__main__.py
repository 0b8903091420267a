"""The log enclave's process."""

import sys

from enclave.audit.handler import AuditHandler
from enclave.runtime.main import serve_host

if __name__ == "__main__":
    sys.exit(serve_host(sys.argv[1:], AuditHandler))
