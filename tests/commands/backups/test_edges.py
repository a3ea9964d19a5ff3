"""What is hard to bring about with a server: torn copies, a tampered log, a cut-off restore."""

import contextlib
import errno
import os
from unittest.mock import Mock

import pytest

from checkvalve.backups import archive
from checkvalve.backups.fence import FencedStore
from checkvalve.backups.identity import FOR_EVER, MARK, Witness, find
from checkvalve.backups.operator import Operator
from checkvalve.core.errors import StoreChanged, WrongState
from checkvalve.core.lifecycle import State
from checkvalve.engine.state import keys
from checkvalve.engine.state.records import Record
from checkvalve.eventlog import events
from checkvalve.eventlog.events import OperatorEvent
from checkvalve.eventlog.seals import Sealer
from checkvalve.history.verify import Verification
from checkvalve.home import Home
from checkvalve.store.base import Charge, Put
from checkvalve.store.redis import RedisStore
from checkvalve.store.sqlite import SqliteStore
from checkvalve.store.vault import Vault

VAULT = Vault("the key of the backups")


@pytest.fixture
async def stack():
    async with contextlib.AsyncExitStack() as stack:
        yield stack


@pytest.fixture
def opened(stack, tmp_path):
    """A server's view of a store, and an operator's, in the home folder of that name."""

    async def opened(name, url=None):
        (home := Home(tmp_path / name)).create()
        served, plain = (
            RedisStore(url, FOR_EVER) if url else SqliteStore(home.database, FOR_EVER)
            for _ in range(2)
        )
        fenced, witness = FencedStore(served, home), Witness(home, plain)
        stack.callback(witness.close)
        for store in (fenced, plain):
            await store.open()
            stack.push_async_callback(store.close)
        await fenced.start(VAULT)
        return fenced, Operator(plain, VAULT, witness, "ann")

    return opened


def event(store, why=""):
    return events.of_operator(OperatorEvent(kind="frozen", at=store.now(), run="r", why=why))


async def problems(store):
    return [report async for report in Verification(store, VAULT).run()][-1]["problems"]


async def test_a_torn_copy_gets_its_pointers_and_totals_back(opened, tmp_path):
    store, operator = await opened("home")
    now, file = store.now(), tmp_path / "backup"
    who = "shop", "agent", "run", "POST", "/pay", now, 600
    held = Record("c_1", State.HELD, *who, claims=["one"], expires_at=now + 600)
    applied = Record("c_2", State.APPLIED, *who, claims=["two"], settled_at=now + 60)
    await store.commit([Put(keys.call(it.id), it.encode()) for it in (held, applied)])
    await store.commit(
        [Charge("counter:a", "c_2", 30, now, 600, None, 660), Put("counter:a", b"1")]
    )
    await operator.back_up(file, final=False)

    store, operator = await opened("other")
    assert (await operator.restore(archive.Archive(file, VAULT), move=False)).doubts.unknown == [
        "c_1"
    ]
    found = await store.read([keys.open_call("one"), keys.last_applied("two"), "counter:a"])
    assert [entry.value for entry in found] == [b"c_1", b"c_2", b"30.0"]


@pytest.mark.parametrize("redis_url", ["redis"], indirect=True)
@pytest.mark.parametrize("is_tampered", [False, True])
async def test_a_long_log_moves_and_tampering_still_shows(opened, redis_url, tmp_path, is_tampered):
    source, operator = await opened("home")
    sealer, file = Sealer(source, VAULT, source.signer), tmp_path / "backup"
    for _ in range(3):
        await source.commit([event(source, str(n)) for n in range(150)])
        await sealer.seal()
    if is_tampered:
        source._inner._writer.execute("DELETE FROM log WHERE position = 200")
    for name, url in (("replica", redis_url), ("back", None)):
        await operator.back_up(file, final=False)
        store, operator = await opened(name, url)
        await operator.restore(archive.Archive(file, VAULT), move=False)
        found = await problems(store)
        assert len(found) == is_tampered and all("1 of the 150" in each for each in found)
        assert len(await store.log(tag=events.around("r"))) == 450 - is_tampered


async def test_a_restore_that_is_cut_short_leaves_the_store_closed(opened, tmp_path, monkeypatch):
    store, operator = await opened("home")
    await operator.back_up(tmp_path / "backup", final=False)
    backup = archive.Archive(tmp_path / "backup", VAULT)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(backup, "pages", lambda: 1 / 0)
        await operator.restore(backup, move=False)
    with pytest.raises(StoreChanged, match="being restored"):
        await store.commit([event(store)])
    with pytest.raises(WrongState, match="run it again"):
        await operator.accept()
    await operator.restore(backup, move=False)
    await store.check()
    await store.commit([event(store)])


async def test_a_file_that_is_replaced_under_a_server_or_between_starts(opened, tmp_path):
    (store, _), (other, _) = await opened("home"), await opened("other")
    await store.commit([event(store)])
    await other.commit([event(other)])
    for part in (tmp_path / "other").glob("store.sqlite*"):
        part.rename(tmp_path / "home" / part.name)
    await store.check()
    with pytest.raises(StoreChanged, match="restart the server"):
        await store.commit([event(store)])
    assert "replaced by another" in (await opened("home"))[0].problem


async def test_a_zero_length_file_from_before_the_upgrade_is_noticed(opened, tmp_path):
    for name in ("served", "new"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "store.sqlite").touch()
    (tmp_path / "served" / "ca.pem").touch()
    assert "emptied" in (await opened("served"))[0].problem
    assert not (await opened("new"))[0].problem


@pytest.mark.parametrize("redis_url", ["redis"], indirect=True)
async def test_a_replica_that_knows_of_a_loss_stops_one_that_does_not(opened, own_redis_url):
    knowing, operator = await opened("knowing", own_redis_url)
    await knowing.commit([event(knowing)])
    await knowing._inner.copier().clear(())
    fresh, _ = await opened("fresh", own_redis_url)
    for replica in (knowing, fresh):
        with pytest.raises(StoreChanged, match="replaced"):
            await replica.commit([event(replica)])
    await operator.accept()
    for replica in (knowing, fresh):
        await replica.check()
        await replica.commit([event(replica)])


async def test_a_commit_during_the_operators_look_is_no_loss(opened, monkeypatch):
    store, operator = await opened("home")
    read = operator._store.read

    async def overtaken(keys):
        entries = await read(keys)
        await store.commit([event(store)])
        return entries

    monkeypatch.setattr(operator._store, "read", overtaken)
    status = await operator.status()
    assert (status.problem, status.lost_until) == (None, None)


async def test_a_move_that_is_cut_short_can_be_made_again(opened, tmp_path, monkeypatch):
    source, operator = await opened("home")
    now = source.now()
    held = Record("c_1", State.HELD, "shop", "agent", "run", "POST", "/pay", now, 600)
    await source.commit([Put(keys.call(held.id), held.encode()), event(source)])
    await operator.back_up(tmp_path / "backup", final=True)
    backup = archive.Archive(tmp_path / "backup", VAULT)

    store, operator = await opened("new")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(operator, "_reopen", lambda *_: 1 / 0)
        await operator.restore(backup, move=True)
    with pytest.raises(StoreChanged, match="restore --move"):
        await store.commit([event(store)])
    with pytest.raises(WrongState, match="run it again"):
        await operator.accept()
    await operator.check_move(backup)
    await operator.restore(backup, move=True)
    assert Record.decode(*await store.read([keys.call(held.id)])).state is State.HELD
    assert len(await store.log(tag=events.around("r"))) == 1


async def test_a_used_store_does_not_pass_for_new_after_a_cut_restore(opened, tmp_path):
    store, operator = await opened("home")
    await store.commit([event(store)])
    await operator.back_up(tmp_path / "backup", final=True)
    backup = archive.Archive(tmp_path / "backup", VAULT)
    operator._witness.path.unlink()  # as on another machine
    backup.pages = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        await operator.restore(backup, move=False)
    with pytest.raises(WrongState, match="needs a new store"):
        await operator.check_move(backup)
    assert (await operator.status()).lost_until


async def test_a_witness_that_cannot_be_written_fails_no_commit(opened, monkeypatch, caplog):
    store, operator = await opened("home")
    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", Mock(side_effect=OSError(errno.ENOSPC, "No space left")))
        for _ in range(2):
            await store.commit([event(store)])
        (warning,) = caplog.messages
        assert "sqlite.witness: No space left" in warning
    await store.check()
    assert operator._witness.read().mark == (await find(store)).mark


async def test_a_witness_that_a_power_cut_left_blank_is_none(opened, tmp_path):
    (tmp_path / "home").mkdir()
    (tmp_path / "home" / "sqlite.witness").write_bytes(bytes(54))
    store, operator = await opened("home")
    await store.commit([event(store)])
    assert operator._witness.read().mark


@pytest.mark.parametrize("redis_url", ["redis"], indirect=True)
async def test_an_earlier_copy_is_noticed_whoever_met_the_error(opened, own_redis_url):
    store, operator = await opened("home", own_redis_url)
    await store.commit([event(store)])
    await operator._store.commit([Put(MARK, b"1")])
    its_id = await store._inner._batcher.submit(("CLIENT", "ID"))
    await operator._store._batcher.submit(("CLIENT", "KILL", "ID", its_id))
    assert not await store.log_has_hole(None)  # which keeps the error to itself
    with pytest.raises(StoreChanged, match="lost its latest changes"):
        await store.commit([event(store)])


@pytest.mark.parametrize("url", ["redis://127.0.0.1:1", "unix:///redis.sock"])
def test_each_database_of_a_redis_has_its_own_witness(tmp_path, url):
    def witness(query):
        return Witness(Home(tmp_path), RedisStore(url + query, FOR_EVER)).path

    assert witness("?db=1") != witness("?db=2") != witness("") == witness("?db=0")
