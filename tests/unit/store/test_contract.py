"""What both stores must do alike."""

import asyncio
import itertools
import time

import pytest
import redis

from checkvalve.core.errors import CheckvalveError, StoreError
from checkvalve.store.base import Add, Append, Charge, Conflict, Delete, Expect, Index, Put, Raise
from checkvalve.store.redis import RedisStore
from checkvalve.store.sqlite import SqliteStore
from checkvalve.store.vault import Vault

_databases = itertools.cycle(range(16))


@pytest.fixture
async def connect(redis_url, tmp_path):
    """Each call opens another connection to one empty store, as a replica would."""
    opened = []
    url = redis_url and f"{redis_url[:-1]}{next(_databases)}"

    async def connect(retention=3600):
        opened.append(
            RedisStore(url, retention) if url else SqliteStore(tmp_path / "db", retention)
        )
        await opened[-1].open()
        return opened[-1]

    yield connect
    for store in opened:
        await store.close()
    if url:
        redis.Redis.from_url(url).flushdb()


@pytest.fixture
async def store(connect):
    return await connect()


async def values(store, *keys):
    return [entry and entry.value for entry in await store.read(keys)]


async def test_any_bytes_come_back_with_the_commits_version(store, connect):
    version = await store.commit([Put("a", b"\x00\xff"), Put("b", b""), Put("ключ", b"1")])
    entries = await (await connect()).read(["b", "none", "a", "ключ", "a"])
    assert entries == [(version, b""), None, (version, b"\x00\xff"), (version, b"1"), entries[2]]
    assert await store.read([]) == []


async def test_a_failed_expectation_changes_nothing_wherever_it_stands(store):
    await store.commit([Put("a", b"1")])
    changes = [Put("b", b"1"), Delete("a"), Add("n", 1, 60), Index("i", "m", 1), Append(b"e", "t")]
    for wrong in (Expect("a", None), Expect("a", "0123456789abcdef"), Expect("x", "0" * 16)):
        with pytest.raises(Conflict) as caught:
            await store.commit([*changes, wrong])
        assert caught.value.key == wrong.key
    assert await values(store, "a", "b", "n") == [b"1", None, None]
    assert (await store.members("i"), await store.log()) == ([], [])


async def test_a_key_put_again_with_the_same_value_has_another_version(store):
    first = await store.commit([Put("a", b"1")])
    await store.commit([Expect("a", first), Delete("a")])
    await store.commit([Expect("a", None), Put("a", b"1")])
    with pytest.raises(Conflict):
        await store.commit([Expect("a", first)])


async def test_one_of_many_claims_wins_across_connections(connect):
    stores = [await connect() for _ in range(3)]
    claims = [s.commit([Expect("k", None), Put("k", b"1"), Add("n", 1, 60)]) for s in stores * 20]
    results = await asyncio.gather(*claims, return_exceptions=True)
    assert sorted(type(result).__name__ for result in results) == ["Conflict"] * 59 + ["str"]
    assert await values(stores[0], "n") == [b"1"]


async def test_expiry_and_its_removal(store):
    await store.commit([Put("a", b"1", 0.05), Put("b", b"1", 0.05), Add("n", 5, 0.05)])
    await store.commit([Put("b", b"2")])
    await asyncio.sleep(0.2)
    assert await values(store, "a", "b", "n") == [None, b"2", None]
    await store.commit([Expect("a", None), Add("n", 1, 60)])
    await store.tidy()
    assert await values(store, "b", "n") == [b"2", b"1"]


async def test_numbers_are_exact(store):
    micros = 1_900_000_000_123_457
    await store.commit([Add("n", 5, 60), Add("n", -7, 60), Raise("t", micros, 60)])
    await store.commit([Raise("t", micros - 1, 60)])
    assert await values(store, "n", "t") == [b"-2", b"%d" % micros]


def charge(payer, amount, at, ceiling=1.0, window=10):
    return Charge("c", payer, amount, 1_900_000_000 + at, window, ceiling, 3600 if window else None)


async def test_a_window_slides_and_a_share_is_given_back_only_while_it_counts(store):
    for number in range(10):
        await store.commit([charge(str(number), 0.1, number)])
    with pytest.raises(Conflict):
        await store.commit([Put("a", b""), charge("over", 0.1, 9.9)])
    await store.commit([charge("fits", 0.2, 11)])
    await store.commit([charge("0", 0.1, 11).refund()])
    await store.commit([charge("5", 0.1, 11).refund()])
    absent, total = await values(store, "a", "c")
    assert (absent, float(total), len(await store.members("c"))) == (None, pytest.approx(0.9), 8)


@pytest.mark.parametrize("window", [10, None])
async def test_no_race_passes_a_ceiling(connect, window):
    stores = [await connect() for _ in range(3)]
    commits = [s.commit([charge(str(n), 3, 0, 20, window)]) for n, s in enumerate(stores * 10)]
    results = await asyncio.gather(*commits, return_exceptions=True)
    assert sum(isinstance(result, str) for result in results) == 6
    await stores[0].commit([charge("approved", 2**52, 0, None, window)])
    assert float((await values(stores[0], "c"))[0]) == 2**52 + 18


async def test_shares_go_when_their_total_expires(store):
    await store.commit([charge("a", 1, 0)._replace(ttl=0.05)])
    await asyncio.sleep(0.2)
    await store.tidy()
    assert await store.members("c") == []


async def test_an_index_is_ordered_and_paged(store):
    scores = {"a": 3, "b": 1_900_000_000.123456, "c": 0, "d": 2, "e": 2}
    await store.commit([Index("i", *entry) for entry in scores.items()] + [Index("j", "z", 1)])
    await store.commit([Index("i", "a", 1), Index("i", "d", None), Index("i", "absent", None)])
    assert await store.members("i") == [("c", 0), ("a", 1), ("e", 2), ("b", scores["b"])]
    assert await store.members("i", up_to=2, offset=1, limit=5) == [("a", 1), ("e", 2)]
    assert await store.members("i", limit=1) == [("c", 0)]
    assert await store.members("i", above=1, limit=1) == [("e", 2)]


@pytest.mark.parametrize("newest_first", [False, True])
@pytest.mark.parametrize("tag", [None, "odd"])
async def test_the_log_is_paged_both_ways(store, tag, newest_first):
    for n in range(0, 10, 2):
        await store.commit([Append(b"%d" % n, "even"), Append(b"%d" % (n + 1), "odd")])
    found, beyond = [], None
    while page := await store.log(tag=tag, beyond=beyond, newest_first=newest_first, limit=3):
        found += [int(entry.value) for entry in page]
        beyond = page[-1].position
    assert found == sorted(range(1, 10, 2) if tag else range(10), reverse=newest_first)


async def test_tidy_drops_only_old_events(connect):
    store = await connect(retention=1)
    await store.commit([Append(b"old", "t")] * 2500)
    await asyncio.sleep(1.1)
    await store.commit([Append(b"new", "t")])
    await store.tidy()
    for tag in (None, "t"):
        assert [entry.value for entry in await store.log(tag=tag, limit=50)] == [b"new"]


@pytest.mark.parametrize("elsewhere", [False, True])
async def test_a_change_wakes_every_waiter(store, connect, elsewhere):
    writer = await connect() if elsewhere else store
    version = await store.commit([Put("a", b"1")])
    await asyncio.sleep(0.2)
    waiters = [asyncio.create_task(store.wait("a", version, 3600)) for _ in range(5)]
    await writer.commit([Put("other", b"1", wake=True)])
    await asyncio.sleep(0.2)
    assert not any(waiter.done() for waiter in waiters)
    await writer.commit([Put("a", b"2", wake=True)])
    await asyncio.wait_for(asyncio.gather(*waiters), 30)


async def test_a_wait_ends_at_once_for_an_old_version_and_at_its_timeout(store):
    version = await store.commit([Put("a", b"1")])
    await asyncio.wait_for(store.wait("a", None, 3600), 30)
    await asyncio.wait_for(store.wait("a", version, 0.05), 30)
    assert abs(store.now() - time.time()) < 5


async def test_another_secret_key_is_named(store):
    await Vault("the first secret key").check_against(store)
    await Vault("the first secret key").check_against(store)
    with pytest.raises(CheckvalveError, match="CHECKVALVE_SECRET_KEY"):
        await Vault("another secret key").check_against(store)


def test_a_sealed_value_opens_only_whole_under_its_own_name_and_key():
    vault = Vault("the first secret key")
    sealed = vault.seal("a", {"token": "line\nbreak"}, b"body\n\xff")
    assert vault.open("a", sealed) == ({"token": "line\nbreak"}, b"body\n\xff")
    assert b"token" not in sealed and b"body" not in sealed
    for other, name, value in [
        (vault, "b", sealed),
        (vault, "a", sealed[:-1]),
        (Vault("x"), "a", sealed),
    ]:
        with pytest.raises(StoreError):
            other.open(name, value)
