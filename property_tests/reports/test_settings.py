import pytest


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_settings_apply_where_the_command_line_is_silent(isoloss, tmp_path, encoding):
    lines = ["[tool.isoloss]", 'suites = ["world"]  ', "", "seed = 7", "max_world = 2", "cases = 1", 'html = "r.html"']
    (tmp_path / "pyproject.toml").write_bytes("\r\n".join(lines).encode(encoding))
    run = isoloss("check", "--seed", 3)
    assert (run.status, run.report["seed"]) == (0, 3)
    assert {name.partition("/")[0] for name in run.results()} == {"world"}
    assert (tmp_path / "r.html").exists()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("sede = 1", "line 2: [tool.isoloss] has no setting 'sede'"),
        ("trust-remote-code = true", "has no setting 'trust-remote-code'"),
        ("seed = -1", "line 2: [tool.isoloss] --seed: give a whole number"),
        ("seed = [1, 2]", "line 2: [tool.isoloss] --seed"),
        ("seed = {a = 1}", "line 2: seed must be text, a number"),
        ('seed = "7', "line 2, column"),
        ("seed = " + "[" * 1000, "nested value depth"),
    ],
)
def test_a_mistake_names_its_place(isoloss, tmp_path, line, words):
    (tmp_path / "pyproject.toml").write_text(f"[tool.isoloss]\n{line}")
    run = isoloss("check")
    assert run.status == 2
    assert run.err.startswith("isoloss: pyproject.toml: ")
    assert words in run.err
