"""A rank's place in its group."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class RankPlace:
    rank: int
    world_size: int
    local_rank: int
    local_world_size: int
    # Across machines: the group's name in the launcher's store. On one, the ranks meet through a file.
    meeting: str | None = None


def local_places(world_size: int) -> list[RankPlace]:
    return [RankPlace(rank, world_size, rank, world_size) for rank in range(world_size)]
