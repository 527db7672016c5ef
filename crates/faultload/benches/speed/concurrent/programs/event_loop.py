"""Runs coroutines that sleep, and then hand a sum to a thread."""

import asyncio
import sys


async def work(task: int) -> int:
    await asyncio.sleep(0.001 * (task % 4))
    return await asyncio.to_thread(sum, range((1 + task % 8) * 50000))


async def main() -> None:
    print(await asyncio.gather(*map(work, range(int(sys.argv[1])))))


asyncio.run(main())
