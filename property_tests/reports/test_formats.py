import json
import xml.etree.ElementTree as ET

import pytest
from markdown_it import MarkdownIt
from selenium import webdriver

NASTY = "<script>alert(1)</script> \"' & ]]> ``` \x1b[2J \ufffe @team [a](b)\n# heading"


def test_the_released_report_opens_whole(isoloss, tmp_path, released, validate):
    report = json.loads(released.read_text())
    validate(report)
    assert isoloss("render", released, "--json", "again.json").status == 0
    again = json.loads((tmp_path / "again.json").read_text())

    def assert_kept(old, new):
        if isinstance(old, dict):
            for key in old:
                assert_kept(old[key], new[key])
        elif isinstance(old, list):
            for pair in zip(old, new, strict=True):
                assert_kept(*pair)
        else:
            assert old == new

    assert_kept(report, again)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", " \r\n\r\n").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: ("\ufeff" + text).encode("utf-16-be"),
        lambda text: json.dumps(json.loads(text), sort_keys=True, separators=(",", ":")).encode(),
    ],
)
def test_a_report_reads_the_same_however_it_is_saved(isoloss, tmp_path, released, save):
    (tmp_path / "saved.json").write_bytes(save(released.read_text()))
    assert isoloss("render", "saved.json", "-v").out == isoloss("render", released, "-v").out != ""


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda text: text[:5000], "cut short: parse error at line"),
        (lambda text: "", "cut short"),
        (lambda text: text.replace("isoloss.report/1", "isoloss.report/2"), "not isoloss.report/2; upgrade"),
        (lambda text: '{"results": []}', "not an isoloss report"),
        (lambda text: "[" * 100_000, "line 1: nested deeper than the limit of 64"),
        (lambda text: text.replace('"cases": ', '"cases": -', 1), ".results[0].cases must be a whole number"),
    ],
)
def test_a_damaged_report_is_refused(isoloss, tmp_path, released, damage, words):
    (tmp_path / "bad.json").write_text(damage(released.read_text()))
    run = isoloss("diff", released, "bad.json")
    assert run.status == 2
    assert run.err.startswith("isoloss: bad.json: ")
    assert words in run.err


def test_a_huge_report_is_refused_unread(isoloss, tmp_path):
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(1 << 30)
    assert "larger than the limit of 512 MiB" in isoloss("render", "huge.json").err


REPLAYS = 'command = [sys.executable, "-m", "isoloss", "replay", "/dev/stdin", *sys.argv[1:]]'


@pytest.mark.parametrize(
    ("scripts", "shown"),
    [(["alone"] * 3, "10.py"), ([REPLAYS] * 3, "10.py"), (["alone", "alone", REPLAYS], "100.py")],
)
def test_a_cause_is_shown_by_its_smallest_case_whose_script_needs_no_isoloss(isoloss, saved, scripts, shown):
    failure = {"verdict": "fail", "diagnosis": {"fault": "mean-of-means", "message": "wrong"}}
    results = [
        failure | {"counterexample": {"case": {"steps": [0] * size}}, "script": script, "repro": f"{size}.py"}
        for size, script in zip((200, 100, 10), scripts, strict=True)
    ]
    lines = isoloss("render", saved("r.json", *results)).out.splitlines()
    assert [line.split()[-1] for line in lines if "Repro:" in line] == [shown]


def test_junit_counts_each_verdict(isoloss, saved, tmp_path):
    verdicts = [{"verdict": each} for each in ("pass", "fail", "hang", "error", "unsupported")]
    isoloss("render", saved("r.json", *verdicts, {"verdict": "fail", "known": True}), "--junit", "r.xml")
    root = ET.parse(tmp_path / "r.xml").getroot()
    counts = {"tests": "6", "failures": "2", "errors": "1"}
    # Jenkins's junit-10.xsd allows `skipped` on a suite, and refuses it on the root.
    assert root.attrib == {"name": "isoloss", **counts}
    assert root.find("testsuite").attrib == {"name": "ddp", "skipped": "2", **counts}
    outcomes = [[child.tag for child in case] for case in root.iter("testcase")]
    assert outcomes == [[], ["failure"], ["failure"], ["error"], ["skipped"], ["skipped"]]


def test_junit_repeats_no_name(isoloss, saved, tmp_path):
    stale = ["known.txt: line 1: now passes", "known.txt: line 2: now passes"]
    rows = [{"name": "loss", "contender": "ours", "device": each} for each in ("cpu", "cuda")]
    isoloss("render", saved("r.json", {}, {}, stale_known_failures=stale, benchmarks=rows), "--junit", "r.xml")
    assert len({case.get("name") for case in ET.parse(tmp_path / "r.xml").iter("testcase")}) == 6


@pytest.fixture
def nasty(saved):
    texts = dict.fromkeys(("subject", "variant", "model", "message", "details", "repro", "script", "reduction"), NASTY)
    failure = {"verdict": "fail", "property": f"{NASTY}/{NASTY}", "diagnosis": {"fault": NASTY, "message": NASTY}}
    row = dict.fromkeys(("name", "contender", "role", "device", "message"), NASTY)
    more = {"environment": {NASTY: NASTY}, "command": [NASTY], "benchmarks": [row, row | {"seconds": 1}]}
    return saved("nasty.json", texts | failure | {"losses": [{"expected": 0, "observed": "nan"}]}, **more)


def test_users_text_stays_text(isoloss, saved, tmp_path, nasty):
    run = isoloss("render", nasty, "-v", "--junit", "r.xml", "--markdown", "r.md")
    changes = isoloss("diff", saved("old.json"), nasty, "--markdown", "diff.md")
    assert "\x1b" not in run.out + changes.out
    assert "<script>alert(1)</script> \"' & ]]>" in ET.parse(tmp_path / "r.xml").find(".//failure").get("message")
    for name in ("r.md", "diff.md"):
        html = MarkdownIt().render((tmp_path / name).read_text())
        assert "alert(1)" in html
        assert not any(tag in html for tag in ("<script", "<a ", "<h1"))


@pytest.fixture(scope="module")
def browser():
    options = webdriver.ChromeOptions()
    for flag in ("--headless", "--no-sandbox", "--disable-dev-shm-usage", "--disable-background-networking"):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService("/usr/bin/chromedriver")) as driver:
        yield driver


def test_the_page_works_offline_in_both_schemes_and_when_narrow(isoloss, tmp_path, released, browser, nasty):
    isoloss("render", released, "--html", "page.html")
    backgrounds = set()
    for width, scheme in ((1200, "light"), (360, "dark")):
        metrics = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        media = {"features": [{"name": "prefers-color-scheme", "value": scheme}]}
        browser.execute_cdp_cmd("Emulation.setEmulatedMedia", media)
        browser.get((tmp_path / "page.html").as_uri())
        assert browser.execute_script("return document.documentElement.scrollWidth") <= width
        assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
        backgrounds.add(browser.execute_script("return getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2
    for selector in ("svg circle.fail", "svg circle.pass", ".track .ours", ".track u", "td.pass", "article pre"):
        assert browser.find_elements("css selector", selector), selector
    browser.execute_script("document.querySelector('td.fail a').click()")
    assert "mean-of-means" in browser.find_element("css selector", ":target").text

    isoloss("render", nasty, "--html", "nasty.html")
    browser.get((tmp_path / "nasty.html").as_uri())
    assert browser.find_elements("css selector", "script") == []
    assert "<script>alert(1)</script>" in browser.find_element("css selector", "article").text


def test_unnamed_failures_of_two_variants_are_one_cause_only_if_they_start_alike(isoloss, saved):
    divisors = {"of": "update", "observed": [1], "expected": [2], "residual": 0.5, "fits": False}
    failed = {"verdict": "fail", "diagnosis": {"divisors": divisors}}
    places = [("a", "world/one"), ("a", "world/two"), ("b", "world/one"), ("c", "outputs/three")]
    out = isoloss("render", saved("saved.json", *(failed | {"variant": v, "property": p} for v, p in places))).out
    assert [line for line in out.splitlines() if line.startswith(("FAIL", "  Also"))] == [
        "FAIL  ddp [a]  world/one",
        "  Also:  world/two; under b",
        "FAIL  ddp [c]  outputs/three",
    ]


def test_a_released_report_replays_with_the_same_causes(isoloss, root, tmp_path, released):
    (tmp_path / "wrong_loop.py").write_text((root / "examples/wrong_loop.py").read_text())
    failed = [each for each in json.loads(released.read_text())["results"] if each["counterexample"]]
    run = isoloss("replay", released, "--json", tmp_path / "report.json")
    assert run.status == 1
    assert {name: each["diagnosis"]["fault"] for name, each in run.results("fail").items()} == {
        each["property"]: each["diagnosis"]["fault"] for each in failed
    }
