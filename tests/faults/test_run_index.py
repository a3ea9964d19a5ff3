"""A rollback finds a run's children by an index, which tidying must leave alone."""

from checkvalve.engine.state.runs import Runs, family
from checkvalve.store.sqlite import SqliteStore


async def test_a_run_that_arrives_during_tidying_unlists_no_other(tmp_path, monkeypatch):
    store = SqliteStore(tmp_path / "store.sqlite", retention=3600)
    await store.open()
    runs, members = Runs(store), store.members
    await store.commit(runs.arrival("job.first"))

    async def with_an_arrival(index, **page):
        if "up_to" not in page and page.get("offset"):
            await store.commit(runs.arrival("job.second"))
        return await members(index, **page)

    monkeypatch.setattr(store, "members", with_an_arrival)
    await runs.unlist_old()
    found = await family(store, "job")
    await store.close()
    assert found == ["job", "job.first", "job.second"]
