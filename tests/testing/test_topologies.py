import pytest
import redis

from stepfleet.testing import LocalCluster, LocalSentinel

PASSWORD = 'pass "word"'


def test_a_slot_moves_with_its_keys_and_the_old_owner_redirects():
    with LocalCluster(password=PASSWORD, appendonly="everysec") as cluster:
        assert cluster.url.startswith("redis+cluster://:pass%20%22word%22@127.0.0.1:")
        assert [cluster.owner(slot) for slot in (0, 8000, 16383)] == cluster.nodes
        slot = cluster.slot_of("{tag}")
        source = cluster.owner(slot)
        source.client().mset({"{tag}a": 1, "{tag}b": 2})

        target = cluster.migrate_slot(slot)

        assert cluster.owner(slot) is target is not source
        assert target.client().mget("{tag}a", "{tag}b") == [b"1", b"2"]
        assert target.client().info()["aof_enabled"]
        with pytest.raises(redis.ResponseError, match=f"{slot} 127.0.0.1:{target.port}"):
            source.client().get("{tag}a")


def test_killing_the_primary_promotes_the_replica():
    with LocalSentinel(password=PASSWORD) as group:
        assert group.url.endswith(f"127.0.0.1:{group.sentinels[-1].port}/{group.service}")
        old = group.primary
        connection = old.client()
        connection.set("key", 1)
        assert connection.wait(1, 20_000) == 1

        new = group.kill_primary()

        assert not old.alive
        assert group.primary is new
        assert new.client().incr("key") == 2
