import pytest
import redis

from stepfleet.testing import FaultProxy


@pytest.fixture
def proxy(redis_server, redis_url):
    with FaultProxy(redis_server) as proxy:
        yield proxy


@pytest.fixture
def connection(proxy):
    with redis.Redis.from_url(proxy.url, socket_timeout=30) as connection:
        yield connection


def test_a_dropped_reply_was_applied_once_and_only_the_match_is_dropped(proxy, connection):
    dropped = proxy.drop_next_reply(containing=b"counter")
    assert connection.set("other", 1)
    assert not dropped.is_set()
    with pytest.raises(redis.ConnectionError):
        connection.incr("counter")
    assert dropped.is_set()
    assert connection.incr("counter") == 2


def test_a_match_may_span_several_reads(proxy, connection):
    needle = b"<" + b"x" * 60_000 + b">"
    proxy.drop_next_reply(containing=needle)
    with pytest.raises(redis.ConnectionError):
        connection.set("key", b"." * 30_000 + needle)
    assert connection.get("key") == b"." * 30_000 + needle


def test_dropping_connections_cuts_a_blocked_reader_and_allows_new_ones(proxy, connection):
    reader = connection.connection_pool.get_connection()
    reader.send_command("BLPOP", "nothing", 0)
    proxy.drop_connections()
    with pytest.raises(redis.ConnectionError):
        reader.read_response()
    assert connection.ping()


def test_nothing_gets_through_while_it_refuses(proxy, connection):
    assert connection.incr("counter") == 1
    proxy.refuse(True)
    with pytest.raises(redis.ConnectionError):
        connection.incr("counter")
    proxy.refuse(False)
    assert connection.incr("counter") == 2
