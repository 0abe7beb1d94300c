"""Rewrites the manual's tables of subjects, properties and faults from what `isoloss list --verbose` prints.

A table stands between `<!-- generated: NAME -->` and `<!-- end -->`. NAME is `subjects`, `faults` or a suite.
"""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BLOCK = re.compile(r"(<!-- generated: ([\w-]+) -->\n).*?(<!-- end -->)", re.DOTALL)


def table(heads: tuple[str, ...], rows: list[tuple[str, ...]]) -> str:
    lines = [f"| {' | '.join(heads)} |", "|---" * len(heads) + "|", *(f"| {' | '.join(row)} |" for row in rows)]
    return "\n".join(lines) + "\n"


def property_rows(claims: dict[str, str]) -> list[tuple[str, ...]]:
    """Properties with one claim share a row, and so do a scenario's loss and update."""
    names: dict[str, list[str]] = {}
    for name, claim in claims.items():
        if pair := re.fullmatch(r"the (reported loss|update) is right (when .*)", claim):
            if pair[1] == "update":
                continue
            name, claim = name.removesuffix("loss") + "*", f"loss and update are right {pair[2]}"
        names.setdefault(f"{claim[0].upper()}{claim[1:]}.", []).append(f"`{name}`")
    return [(", ".join(each), claim) for claim, each in names.items()]


def tables(listing: str) -> dict[str, str]:
    subjects = re.findall(r"^  (\S+) +(?:found|missing) +(.*?) \(", listing, re.MULTILINE)
    faults = re.findall(r"^  (\S+) +(.*)\n +Fix: (.*)", listing, re.MULTILINE)
    suites: dict[str, dict[str, str]] = {}
    for suite, name, claim in re.findall(r"^    (\w+)/(\S+) +(.*)", listing, re.MULTILINE):
        suites.setdefault(suite, {})[name] = claim
    return {
        "subjects": table(("Subject", "What it checks"), [(f"`{name}`", summary) for name, summary in subjects]),
        "faults": table(("Id", "What goes wrong", "Fix"), [(f"`{name}`", what, fix) for name, what, fix in faults]),
        **{suite: table(("Property", "Demands"), property_rows(claims)) for suite, claims in suites.items()},
    }


def pages() -> dict[Path, str]:
    """Each page as it should be."""
    current = tables(subprocess.check_output([ROOT / ".venv/bin/isoloss", "list", "--verbose"], text=True))
    texts = {page: page.read_text() for page in (ROOT / "docs").glob("*.md")}
    if missing := current.keys() - {name for text in texts.values() for _, name, _ in BLOCK.findall(text)}:
        sys.exit(f"the manual has no generated table for: {', '.join(sorted(missing))}")
    return {
        page: BLOCK.sub(lambda block: block[1] + current[block[2]] + block[3], text) for page, text in texts.items()
    }


if __name__ == "__main__":
    stale = {page: text for page, text in pages().items() if text != page.read_text()}
    if "--check" in sys.argv and stale:
        sys.exit(f"run scripts/docs: the tables in {', '.join(page.name for page in stale)} are out of date")
    for page, text in stale.items():
        page.write_text(text)
