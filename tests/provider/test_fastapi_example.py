import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

from sentinel_testbed.shipped import CLEAN_MODEL
from tests.support.capturing import kept, new_spool

PATIENCE = 240
WORKERS = 2


def test_the_guide_shows_the_example_as_it_is(pytestconfig):
    example = (pytestconfig.rootpath / "examples" / "fastapi_server.py").read_text()
    assert (
        example.partition("\n\n")[2]
        in (pytestconfig.rootpath / "docs/guides/capture.md").read_text()
    )


def test_workers_that_get_sigterm_have_logged_every_image(tmp_path, pytestconfig):
    spool, prompts = new_spool(tmp_path / "provider"), [f"a boot {n}" for n in range(8)]
    settings = {"MODEL": str(CLEAN_MODEL), "SENTINEL_HOME": str(spool.home), "OMP_NUM_THREADS": "1"}

    def order(prompt):
        with closing(HTTPConnection(*listener.getsockname(), timeout=PATIENCE)) as connection:
            body = json.dumps({"prompt": prompt, "steps": 4})
            connection.request("POST", "/images", body, {"Content-Type": "application/json"})
            return connection.getresponse().read()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [
            *(sys.executable, "-m", "uvicorn", "examples.fastapi_server:app"),
            *("--workers", str(WORKERS), "--fd", str(listener.fileno())),
            *("--timeout-worker-healthcheck", str(PATIENCE)),
        ]
        with subprocess.Popen(
            command,
            cwd=pytestconfig.rootpath,
            env=os.environ | settings | {"CUDA_VISIBLE_DEVICES": ""},
            pass_fds=[listener.fileno()],
            stderr=subprocess.PIPE,
            text=True,
        ) as server:
            try:
                started = 0
                while started < WORKERS:
                    line = server.stderr.readline()
                    assert line and "Traceback" not in line  # noqa: PT018
                    started += "startup complete" in line
                with ThreadPoolExecutor(4) as users:
                    assert all(each.startswith(b"\x89PNG") for each in users.map(order, prompts))
            finally:
                server.send_signal(signal.SIGTERM)
                last_words = server.communicate(timeout=PATIENCE)[1]
    assert last_words.count("shutdown complete") == WORKERS
    assert sorted(kept(spool)) == [(prompt, True) for prompt in prompts]
    assert len(list((spool.folder / "journal").iterdir())) == WORKERS
