"""What the replies of a group's ranks, and the silence of the others, amount to."""

from collections.abc import Callable
from typing import Any

from isoloss.process.tracebacks import clipped

Reply = dict[str, Any]


def _ranks(numbers: list[int]) -> str:
    return f"rank {numbers[0]}" if len(numbers) == 1 else f"ranks {', '.join(map(str, numbers))}"


def outcome(
    world_size: int, replies: dict[int, Reply], stack: Callable[[int], list[str]], deadlocked: bool, timeout: float
) -> Reply:
    everyone = range(world_size)
    waiting = [rank for rank in everyone if rank not in replies]
    # A death comes first, since it makes the other ranks raise.
    bad = sorted((rank for rank in replies if replies[rank]["status"] != "ok"), key=lambda r: "died" not in replies[r])
    if not bad and not waiting:
        return {"status": "ok", "ranks": [replies[rank]["steps"] for rank in everyone]}

    def where(rank: int) -> str:
        if rank in replies:
            return f"Rank {rank} has finished."
        return clipped("\n".join([f"Rank {rank} is at:", *stack(rank)[::-1]]))

    if bad:
        first = replies[bad[0]]
        first_rank = min(rank for rank in bad if replies[rank]["message"] == first["message"])
        message = first["message"]
        if first["status"] == "failed":
            message = f"rank {first_rank} {message}" + (f"; that left {_ranks(waiting)} waiting" if waiting else "")
        is_refusal = len(bad) == len(everyone) and not any("died" in reply for reply in replies.values())
        return {
            "status": first["status"],
            "message": message,
            "details": "\n".join([replies[first_rank].get("details", ""), *map(where, waiting)]).strip(),
            "stranded": bool(waiting),
            "refused": is_refusal,
        }

    message = f"deadlock: {_ranks(waiting)} will wait for ever" if deadlocked else f"no result within {timeout:g} s"
    return {"status": "hang", "message": message, "details": "\n".join(map(where, everyone))}
