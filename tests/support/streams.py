"""Streams that stand still, until the test lets them go on."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from provider_client import Provider
from provider_client.requests.protocol import check_enclave
from sentinel_core.client.network.transport import Conversation
from sentinel_core.errors import TransportError
from sentinel_core.v1 import enclave_pb2 as wire


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def until_closed(transport, policy):
    def is_closed():
        try:
            check_enclave(transport, policy)
        except TransportError:
            return True

    until(is_closed)


def greeted(transport):
    """A stranger that has said hello, and says no more."""
    conversation = Conversation(transport.exchange)
    conversation.send([wire.ExchangeRequest(hello=bytes(32))])
    conversation.receive("greeting")
    return closing(conversation)


class Held:
    """An audit that has sent its first chunk."""

    def __init__(self, world, transport, request, wait=True):
        self._transport, self._wait = transport, wait
        self.sending, self._released = threading.Event(), threading.Event()
        self._pool = ThreadPoolExecutor(1)
        provider = Provider(world.provider.home, enclave=self)
        self._answer = self._pool.submit(provider.submit, request)

    def __enter__(self):
        assert not self._wait or self.sending.wait(30), self._answer.result(0)
        return self

    def __exit__(self, *exception):
        self._released.set()
        self._pool.shutdown()

    def exchange(self, frames):
        def held():
            for frame in frames:
                yield frame
                if frame.HasField("chunk"):
                    self.sending.set()
                    self._released.wait()

        return self._transport.exchange(held())

    def finish(self):
        self._released.set()
        return self._answer.result()
