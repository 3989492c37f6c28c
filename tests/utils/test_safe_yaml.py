import pytest

from latentvla_jax.utils.errors import InputError
from latentvla_jax.utils.safe_yaml import read_yaml


def make_alias_chain(template, alias_count, level_count):
    levels = (f"a{n + 1}: &a{n + 1} " + template % ", ".join([f"*a{n}"] * alias_count) for n in range(level_count))
    return "\n".join(["a0: &a0 {k: v}", *levels])


def test_read_yaml_resolves_aliases_and_optionally_types(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "a.yaml").write_text("a: &a {x: 010}\nb: *a\n")
    assert read_yaml("~/a.yaml") == {"a": {"x": 8}, "b": {"x": 8}}
    assert read_yaml("~/a.yaml", typed=False) == {"a": {"x": "010"}, "b": {"x": "010"}}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (make_alias_chain("[%s]", 9, 9), "Line 7: The aliases expand"),
        (make_alias_chain("{<<: [%s]}", 9, 9), "The aliases expand"),
        (make_alias_chain("[%s]", 1, 100), "nested more than 64"),
        ("a: " + "[" * 100, "nested more than 64"),
        ("a: &a [*a]", r"alias \*a refers to a value that contains it"),
        ("a: 1" + ":1" * 1000, "integer has more than 1,000"),
        ("a: 1\na: 2", "Line 2: The key 'a' occurs twice"),
        ("a: !!bool maybe", "not valid YAML"),
        ("a: !!python/name:os.getcwd", "not valid YAML"),
    ],
    ids=["lists", "merges", "alias_depth", "depth", "cycle", "integer", "duplicate", "tag", "python"],
)
def test_read_yaml_rejects_unbounded_or_invalid_file(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        read_yaml(tmp_path / "a.yaml")
