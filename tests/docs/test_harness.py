"""The checks of the manual notice the faults that they are there for."""

import pytest

from tests.docs import examples, pages

PAGE = """# A `wb.cache` call, twice

<!-- not run: it needs
a GPU -->
```python
x = 1
```

```bash
A=1 workbench gates --model 'a b' \\
    --out c && make test  # a comment
```

# A `wb.cache` call, twice
[one](a.md#b) ![two](c.png) <img src="d.png" alt=""> `[not](e.md)`
"""


def test_reading_a_page(tmp_path):
    (tmp_path / "page.md").write_text(PAGE)
    python, shell = pages.blocks(tmp_path / "page.md")
    assert (python.marked("not run"), shell.marked("not run")) == ("it needs a GPU", None)
    assert python.source.splitlines().index("x = 1") == PAGE.splitlines().index("x = 1")
    assert shell.commands == [["A=1", "workbench", "gates", "--model", "a b", "--out", "c"], ["make", "test"]]
    assert pages.links(PAGE) == ["a.md#b", "c.png", "d.png"]
    assert pages.anchors(PAGE) == {"a-wbcache-call-twice", "a-wbcache-call-twice-1"}


@pytest.mark.parametrize(
    "code",
    ["wb.read_pair('a')", "wb.read_pairs()", "wb.read_pairs('a', 'b')", "f(wb.read_pairs('a', clen=1))"],
)
def test_a_wrong_call_is_noticed(code):
    with pytest.raises((AssertionError, AttributeError), match="read_pair"):
        examples.check_calls(code, "page.md")


@pytest.mark.parametrize(
    "line",
    [
        "workbench gates --model m --out o --layres 3",
        "torchrun --nproc-per-node 2 -m workbench gate",
        "A=1 .venv/bin/workbench gates --model m --out o --seed x",
        "python benchmarks/missing.py",
        "make missing",
    ],
)
def test_a_wrong_command_is_noticed(line):
    with pytest.raises(AssertionError):
        examples.check_command(line.split())
