import pytest

from boxd.protocol.request_ids import ClientRequest, RequestIds


def opened(ids, client=0, request_id="a", progress_token=None):
    request = ClientRequest(client=client, id=request_id, progress_token=progress_token)
    ids.add(request)
    return request


@pytest.mark.parametrize("value", ["1", True, None, [1], {"id": 1}, 2])
def test_only_the_number_that_the_server_was_given_finds_a_request(value):
    ids = RequestIds()
    request = opened(ids)
    assert ids.find(1) is ids.find(1.0) is request
    assert ids.find(value) is None


def test_an_id_is_never_given_twice():
    ids = RequestIds()
    first = opened(ids)
    assert ids.remove_all() == [first]
    assert [first.server_id, ids.next_id(), opened(ids).server_id] == [1, 2, 3]


def test_requests_under_one_id_are_kept_apart():
    ids = RequestIds()
    older = opened(ids)
    newer = opened(ids)
    others = opened(ids, client=1)
    assert ids.find_by_client(0, "a") is older

    ids.remove(newer)
    assert ids.requests_of(0) == [older]
    ids.remove(older)
    assert ids.find_by_client(0, "a") is None
    assert ids.find_by_client(1, "a") is others


def test_progress_is_found_only_for_a_client_that_asked_for_it():
    ids = RequestIds()
    silent = opened(ids)
    asking = opened(ids, request_id="b", progress_token=0)
    assert ids.find_by_progress({"progressToken": silent.server_id}) is None

    at_server = asking.params_for_server({"_meta": {"progressToken": 0}})["_meta"]
    assert ids.find_by_progress(at_server).progress_for_client(at_server) == {"progressToken": 0}
