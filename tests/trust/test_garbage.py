import asyncio
import gc
import weakref

from runtime import memory


def test_an_old_reference_cycle_is_freed_though_nothing_is_allocated(monkeypatch):
    monkeypatch.setattr(memory, "_LEAST_COLLECTION_INTERVAL_S", 0)

    class Connection:
        pass

    async def run():
        freed = asyncio.Event()
        connection = Connection()
        connection.itself = connection
        weakref.finalize(connection, freed.set)
        gc.collect(1)  # it lives on, and so moves to the oldest generation
        del connection
        collector = asyncio.create_task(memory.keep_collecting())
        await asyncio.wait_for(freed.wait(), 60)
        collector.cancel()

    asyncio.run(run())
