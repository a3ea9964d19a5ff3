"""`log verify` on real stores that are changed behind its back."""

import asyncio
import contextlib
import json
import sqlite3
import time

import pytest
import redis

from checkvalve.core import codec
from checkvalve.core.errors import CheckvalveError
from checkvalve.eventlog import events
from checkvalve.eventlog.seals import HEAD, SEALS, Sealer
from checkvalve.history.verify import Verification
from checkvalve.store.base import Append, Conflict, Delete, Expect, Put
from checkvalve.store.redis import PREFIX, RedisStore
from checkvalve.store.sqlite import SqliteStore
from checkvalve.store.vault import Vault
from tests.commands.history.commands import command, reported
from tests.support.proxy import Proxy

VAULT = Vault("the secret of these tests")
DAY = 86400.0


def note(at, n):
    event = {"kind": "note", "run": "r", "at": at, "n": n}
    return Append(codec.encode(event), events.around("r"))


class Chain:
    """A log, with the hands of one who has the store and not the key."""

    def __init__(self, folder, url):
        self._path, self._url, self._stores = folder / "store.sqlite", url, []
        self._redis = url and redis.Redis.from_url(url)
        if url:
            self._redis.flushall()

    async def process(self, retention=30 * DAY):
        store = (
            RedisStore(self._url, retention) if self._url else SqliteStore(self._path, retention)
        )
        await store.open()
        await VAULT.check_against(store)
        self._stores.append(store)
        self.store, self.sealer = store, Sealer(store, VAULT, store.signer)
        return self.store, self.sealer

    async def close(self):
        for store in self._stores:
            await store.close()
        if self._url:
            self._redis.close()

    async def write(self, *numbers, age=0.0, seal=True):
        at = self.store.now() - age
        await self.store.commit([note(at, n) for n in numbers])
        if seal:
            now, self.store.now = self.store.now, lambda: at
            await self.sealer.seal()
            self.store.now = now
            (head,) = await self.store.read([HEAD])  # not to expire by that clock
            await self.store.commit([Put(HEAD, head.value if head else b"")])

    async def rows(self):
        """Each event under its number, and each seal as `seal N`."""
        found = {json.loads(e.value)["n"]: e for e in await self.store.log()}
        seals = await self.store.log(tag=SEALS)
        return found | {f"seal {json.loads(e.value)['number']}": e for e in seals}

    def _sql(self, *statement):
        with contextlib.closing(sqlite3.connect(self._path)) as database, database:
            database.execute(*statement)

    def remove(self, *entries):
        for entry in entries:
            if self._url:
                self._redis.xdel(PREFIX + "log", entry.position)
            else:
                self._sql("DELETE FROM log WHERE position = ?", (entry.position,))

    def rewrite(self, values):
        if not self._url:
            for position, value in values.items():  # as text, like an edit by hand
                self._sql("UPDATE log SET value = ? WHERE position = ?", (value.decode(), position))
            return
        rows = self._redis.xrange(PREFIX + "log")
        self._redis.delete(PREFIX + "log")
        for position, fields in rows:
            changed = {name: values.get(position.decode(), old) for name, old in fields.items()}
            self._redis.xadd(PREFIX + "log", changed, id=position)

    def append(self, value):
        if self._url:
            self._redis.xadd(PREFIX + "log", {"v": value})
        else:
            self._sql("INSERT INTO log VALUES (NULL, ?, 'r', ?)", (time.time(), value))

    async def verify(self, head="", vault=VAULT):
        return [report async for report in Verification(self.store, vault, head).run()][-1]

    async def problems(self, head=""):
        return " | ".join((await self.verify(head))["problems"])


@pytest.fixture
async def empty(tmp_path, redis_url):
    chain = Chain(tmp_path, redis_url)
    await chain.process()
    yield chain
    await chain.close()


@pytest.fixture
async def chain(empty):
    for stretch in ((1, 2, 3), (4, 5, 6), (7, 8, 9)):
        await empty.write(*stretch)
    return empty


async def test_an_untouched_log_is_intact(chain):
    await chain.write(10, seal=False)
    result = await chain.verify()
    assert (result["ok"], result["events"], result["unsealed"]) == (True, 10, 1)
    await chain.sealer.seal()
    assert await chain.problems(result["head"]) == ""
    with pytest.raises(CheckvalveError, match="another secret key"):
        await chain.verify(vault=Vault("not the secret of these tests"))


@pytest.mark.parametrize(
    ("removed", "problem"),
    [
        ([5], "1 of the 3 events"),
        ([9], "1 of the 3 events"),
        ([1], "1 of the 3 events"),
        ([1, 2, 3, "seal 1"], "has a part removed"),
        ([4, 5, 6, "seal 2"], "has a part removed"),
        (["seal 2"], "has a part removed"),
        ([7, 8, 9, "seal 3"], "was cut off"),
        ([*range(1, 10), "seal 1", "seal 2", "seal 3"], "was cut off"),
    ],
)
async def test_a_removal_is_found_also_after_more_is_sealed(chain, removed, problem):
    rows = await chain.rows()
    chain.remove(*(rows[name] for name in removed))
    assert problem in await chain.problems()
    await chain.process()
    await chain.write(10)
    assert "removed" in await chain.problems()


@pytest.mark.parametrize("removed", [[1], [2], [3], [1, 2, 3]])
@pytest.mark.parametrize("is_first", [True, False])
async def test_a_removal_before_the_seal_is_found_for_good(empty, removed, is_first):
    if not is_first:
        await empty.write(0)
    await empty.write(1, 2, 3, seal=False)
    rows = await empty.rows()
    empty.remove(*(rows[n] for n in removed))
    assert "removed since it was last sealed" in await empty.problems()
    for more in (4, 5):
        await empty.write(more)
        assert "removed just before it was sealed" in await empty.problems()


async def test_trimming_what_was_never_sealed_is_no_removal(empty):
    await empty.process(retention=0.001)
    await empty.write(1, 2, seal=False)
    await asyncio.sleep(0.01)
    await empty.store.tidy()
    assert await empty.rows() == {} and await empty.problems() == ""
    await empty.write(3)
    assert await empty.problems() == ""


async def test_an_edit_is_found_and_named(chain):
    rows = await chain.rows()
    chain.rewrite({rows[5].position: rows[5].value.replace(b'"n":5', b'"n":50')})
    assert await chain.problems() == f"the event at {rows[5].position} was edited or forged"
    seal = rows["seal 1"]
    chain.rewrite({seal.position: seal.value.replace(b'"count":3', b'"count":2')})
    assert f"the seal at {seal.position} was edited" in await chain.problems()


async def test_a_swap_is_found_also_between_two_writers(chain):
    rows = await chain.rows()
    await chain.write(10, seal=False)
    await chain.process()
    await chain.write(11)
    rows = await chain.rows()
    chain.rewrite({rows[10].position: rows[11].value, rows[11].position: rows[10].value})
    assert "were reordered" in await chain.problems()
    chain.rewrite({rows[4].position: rows[5].value, rows[5].position: rows[4].value})
    assert "out of order" in await chain.problems()


@pytest.mark.parametrize(("added", "problem"), [(9, "is a copy"), (None, "edited or forged")])
async def test_sealing_does_not_make_a_copy_or_a_forgery_good(chain, added, problem):
    chain.append((await chain.rows())[added].value if added else b'{"at":0')
    assert problem in await chain.problems()
    await chain.sealer.seal()
    assert problem in await chain.problems()


async def test_removing_the_head_hides_nothing(chain):
    rows = await chain.rows()
    chain.remove(rows[7], rows[8], rows[9], rows["seal 3"])
    await chain.store.commit([Put(HEAD, b"forged")])
    assert "head of the chain was edited" in await chain.problems()
    await chain.store.commit([Delete(HEAD)])
    assert "head of the chain was removed" in await chain.problems()
    chain.remove(rows["seal 1"], rows["seal 2"])
    assert "after seal 1, which was removed" in await chain.problems()
    await chain.process()
    await chain.sealer.seal()
    assert "sealed anew" in await chain.problems()


async def test_a_store_put_back_to_an_earlier_day_is_found_by_a_kept_head(chain):
    (earlier,) = await chain.store.read([HEAD])
    await chain.write(10)
    head, rows = (await chain.verify())["head"], await chain.rows()
    chain.remove(rows[10], rows["seal 4"])
    await chain.store.commit([Put(HEAD, earlier.value)])
    assert "before the head that you gave" in await chain.problems(head)
    await chain.process()
    await chain.write(11)
    assert "is not the head that you gave" in await chain.problems(head)


async def test_retention_explains_the_loss_of_old_events_only(empty):
    await empty.write(1, 2, age=40 * DAY)
    await empty.write(3, 4, age=31 * DAY)
    await empty.write(5, 6, age=29 * DAY)
    rows = await empty.rows()
    for name in (1, 2, "seal 1", 3, 4, "seal 2"):
        empty.remove(rows[name])
        assert await empty.problems() == ""
    empty.remove(rows[5])
    assert "1 of the 2 events" in await empty.problems()


async def test_real_trimming_and_a_longer_retention_afterwards(empty):
    store, _ = await empty.process(retention=0.01)
    await empty.write(1, 2)
    while await store.log():
        await store.tidy()
    assert await empty.problems() == ""
    await empty.process()
    await empty.write(3)
    result = await empty.verify()
    assert (result["ok"], result["events"]) == (True, 1)


async def test_replicas_that_race_and_conflict_make_one_chain(empty):
    async def work(store, sealer):
        for n in range(30):
            notes = [note(store.now(), n)] * 20
            with contextlib.suppress(Conflict):
                await store.commit([Expect("absent", "v" * 16 if n % 3 == 0 else None), *notes])
            await sealer.seal()

    async def check():
        return [await empty.problems() for _ in range(5)]

    processes = [await empty.process() for _ in range(3)]
    meanwhile, *_ = await asyncio.gather(check(), *(work(*process) for process in processes))
    await empty.sealer.finish()
    result = await empty.verify()
    assert (result["problems"], result["events"], result["unsealed"]) == ([], 1200, 0)
    assert set(meanwhile) == {""}


def test_the_command_with_a_server_and_after_it(tmp_path, api):
    with Proxy(tmp_path, {"shop": (api.url, "unmatched: {write: allow}")}) as proxy:
        proxy.agent(run="r").post("/things", json={"amount": 100})
        assert reported(proxy.home, "log", "verify")["events"] == 2
        assert command(proxy.home, "log", "verify", "--head", "x").status == 2
    assert reported(proxy.home, "log", "verify")["unsealed"] == 0
    assert "applied 200" in command(proxy.home, "trace", "r").out
    with contextlib.closing(sqlite3.connect(proxy.home / "store.sqlite")) as database, database:
        database.execute("""UPDATE log SET value = replace(value, '"amount":100', '"amount":1')""")
    result = command(proxy.home, "log", "verify")
    assert result.status == 1 and "(sending, c_" in result.out
