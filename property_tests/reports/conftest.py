import json
from pathlib import Path

import pytest


@pytest.fixture
def released():
    """A report of the first format, which every release must open."""
    return Path(__file__).with_name("released") / "report-1.json"


@pytest.fixture
def saved(tmp_path):
    """Writes a report with these results, each a passing one but for the fields given."""

    def save(name, *results, **fields):
        usual = {"subject": "ddp", "property": "world/equal-tokens-loss", "verdict": "pass", "cases": 6}
        report = {"schema": "isoloss.report/1", "results": [usual | each for each in results], **fields}
        (tmp_path / name).write_text(json.dumps(report))
        return name

    return save
