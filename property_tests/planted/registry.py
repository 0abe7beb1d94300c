"""Makes each planted loop a variant of one subject, so that one worker serves them all."""

import dataclasses

import isoloss


@dataclasses.dataclass(frozen=True)
class Planted:
    loop: type
    fault: str | None  # its id in the catalogue, if it has one; or two ids
    caught_by: tuple[str, ...]  # patterns of properties that must fail


class Registry(dict):
    def __init__(self):
        def train(case):
            self[case.variant].loop(case).run()

        self.train = train

    def add(self, name, caught_by="", *, fault=None, **declared):
        def register(loop):
            self[name] = Planted(loop, fault, tuple(caught_by.split()))
            note = f"{name} | {fault or ''} | {caught_by}"  # for the scorecard
            notes = (note,) if caught_by else ()
            isoloss.subject(variant=name, notes=notes, focus=caught_by, **declared)(self.train)
            return loop

        return register
