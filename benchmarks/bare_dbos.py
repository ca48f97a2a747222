"""The floor for a job's cost: a queued DBOS workflow that does nothing, with DBOS's defaults."""

import asyncio
import os
import time
from functools import partial

from dbos import DBOS

from .apart import take_turns

ended = []


@DBOS.workflow()
async def no_op(number):
    ended.append(number)
    return number


async def each_ms(queue, count):
    ended.clear()
    began = time.process_time()
    for number in range(count):
        handle = await queue.enqueue_async(no_op, number)
    while len(ended) < count:
        await asyncio.sleep(0.02)
    await handle.get_result(polling_interval_sec=0.02)
    return (time.process_time() - began) / count * 1000


def side():
    url = os.environ["LONGRUN_DATABASE_URL"]
    url = url if "://" in url else f"sqlite:///{url}"
    DBOS(config={"name": "bare", "system_database_url": url, "log_level": "ERROR"})
    DBOS.launch()
    queue = DBOS.register_queue("queue")
    asyncio.run(take_turns(partial(each_ms, queue)))
    DBOS.destroy()
