"""The queue before the server's places, without a network."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from enclave.admission import BusyError, Client, StreamQueue
from sentinel_core.errors import TransportError
from sentinel_core.limits import LIMITS
from tests.support.streams import until


@pytest.fixture
def join():
    """Has a new client of a tenant enter a queue, and returns once it is in it."""
    joined = []

    def join(queue, tenant):
        client, before = Client(LIMITS, lambda: None), len(queue.inside) + queue.waiting
        client.identify(tenant)
        joined.append((queue, client))
        entering = pool.submit(queue.enter, client)
        until(lambda: entering.done() or len(queue.inside) + queue.waiting > before)
        if entering.done():
            entering.result()
        return client

    with ThreadPoolExecutor(16) as pool:
        yield join
        for queue, client in joined:
            client.gone = True
            queue.wake()


def test_one_tenant_gets_half_of_the_places_and_half_of_the_queue(join):
    queue = StreamQueue(places=4, queue=4)
    for _ in range(4):
        join(queue, "greedy")
    with pytest.raises(BusyError):
        join(queue, "greedy")
    join(queue, "other")
    assert [each.tenant for each in queue.inside] == ["greedy", "greedy", "other"]


def test_tenants_take_turns_at_a_single_place(join):
    queue, served = StreamQueue(places=1, queue=8), []
    for tenant in "aaabc":
        join(queue, tenant)
    while queue.inside:
        served.append(queue.inside[0].tenant)
        queue.leave(queue.inside[0])
    assert served == list("abcaa")


def test_work_stops_once_its_client_has_left():
    client = Client(LIMITS, lambda: None)
    client.require_turn()
    client.gone = True
    with pytest.raises(TransportError):
        client.require_turn()
