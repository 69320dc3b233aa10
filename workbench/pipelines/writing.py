"""A drafted recipe as TOML, and as Python that uses only the public names."""

import json
import math
import textwrap
import tomllib
from dataclasses import replace
from typing import Any

import tomli_w

from workbench.lineage import INSIDE
from workbench.pipelines import catalog
from workbench.pipelines.drafting import Draft
from workbench.pipelines.recipe import NONE, REFERENCE, VERSION
from workbench.pipelines.steps import HALVES, Python, Ref, Step, map_leaves

_WIDTH = 100


def as_toml(draft: Draft) -> str:
    """The author's own text, comments included, wherever new file names are all that has changed."""

    def plain(leaf: Any) -> Any:
        if isinstance(leaf, Ref):
            halves = not leaf._swept and draft.steps[leaf._name].function == "split" and leaf._path
            return repr(Ref(leaf._name, (HALVES[int(leaf._path[0])], *leaf._path[1:])) if halves else leaf)
        if leaf is None:
            return NONE
        return leaf[0] + leaf if isinstance(leaf, str) and REFERENCE.fullmatch(leaf) else leaf

    def table(step: Step) -> dict[str, Any]:
        options = {str(name): map_leaves(plain, value) for name, value in step.arguments.items()}
        if isinstance(step.function, Python):
            return {"python": step.function.description} | {k: v for k, v in options.items() if k != "python"}
        owner = f"{options.pop('self')[1:]}." if "self" in options else ""
        return {"run": f"{owner}{step.function}"} | options

    head = {key: value for key, value in draft.head.items() if value or value == 0}
    rest = {key: value for key, value in (("needs", draft.inputs.needs), ("sweep", draft.sweeps)) if value}
    if draft.text is not None:
        text = draft.text
        for old, new in draft.inputs.renamed.items():
            for quoted in (json.dumps(old, ensure_ascii=False), f"'{old}'"):
                text = text.replace(quoted, json.dumps(new, ensure_ascii=False))
        if _same(text, rest, {name: table(step) for name, step in draft.steps.items()}):
            return text
    steps = {name: table(step) for name, step in draft.steps.items()}
    return tomli_w.dumps({"version": VERSION, **head, **rest, "steps": steps}, multiline_strings=False)


def _same(text: str, rest: dict[str, Any], steps: dict[str, dict[str, Any]]) -> bool:
    try:
        written = tomllib.loads(text)
    except tomllib.TOMLDecodeError:
        return False
    return all(written.get(key) == rest.get(key) for key in ("needs", "sweep")) and all(
        steps[name][option] == value or option == "run" or str(value).startswith("@")
        for name, table in written["steps"].items()
        for option, value in table.items()
    )


def as_python(draft: Draft) -> str:
    """Plain calls that end by printing the findings. A sweep is run by its recipe."""
    if draft.sweeps and not draft.python:
        return 'run = wb.read_recipe("recipe.toml").run()\nprint(run.summary())'
    sources = dict.fromkeys(
        part.source.strip() + "\n\n" for part in draft.python if part.source.startswith("def ")
    )
    lines = [
        *sources,
        *(
            f"sweep_{name} = {_literal(values[0])}  # the first of the sweep"
            for name, values in draft.sweeps.items()
        ),
    ]
    lines += [_statement(step, draft) for step in draft.steps.values()]
    return "\n".join(lines)


def _statement(step: Step, draft: Draft) -> str:
    arguments = dict(step.arguments)
    if step.inside:
        del arguments[INSIDE]
        body = textwrap.indent(_statement(replace(step, arguments=arguments), draft), "    ")
        return f"with {', '.join(map(_literal, step.inside))}:\n{body}"
    if isinstance(step.function, Python):
        if not step.function.source.startswith("def "):
            return f"{step.name} = ...  # {' '.join(step.function.description.split())}"
        name, first = step.function.source[4:].partition("(")[0], [n for n in arguments if isinstance(n, int)]
        if not step.function.called:
            return f"{step.name} = {name}"
    elif "self" in arguments:
        name = f"{_literal(arguments.pop('self'))}.{step.function}"
        first = [n for n in arguments if isinstance(n, int)]
    else:
        name, first, signature = f"wb.{step.function}", [], catalog.signature(str(step.function))
        for option in signature.positional if signature else ():
            if option not in arguments:
                break
            first.append(option)  # type: ignore[arg-type]
        source = arguments.get("source")
        if step.function == "load_model" and isinstance(source, str) and source in draft.commits:
            arguments.setdefault("revision", draft.commits[source])
    parts = [_literal(arguments.pop(option)) for option in first]
    parts += [f"{option}={_folded(value)}" for option, value in arguments.items()]
    line = f"{step.name} = {name}({', '.join(parts)})"
    return (
        line
        if len(line) <= _WIDTH
        else "\n    ".join([f"{step.name} = {name}(", *(f"{p}," for p in parts)]) + "\n)"
    )


def _folded(value: Any) -> str:
    """A long list or dict with an item a line."""
    if len(text := _literal(value)) < _WIDTH - 20 or not isinstance(value, list | tuple | dict):
        return text
    keys = [f"{_literal(key)}: " for key in value] if isinstance(value, dict) else [""] * len(value)
    items = map(_literal, value.values() if isinstance(value, dict) else value)
    lines = (f"        {key}{item},\n" for key, item in zip(keys, items, strict=True))
    return f"{text[0]}\n{''.join(lines)}    {text[-1]}"


def _literal(value: Any) -> str:
    if isinstance(value, Ref):
        path = (
            f".{p}" if isinstance(p, str) and p.isidentifier() else f"[{_literal(p)}]" for p in value._path
        )
        return ("sweep_" if value._swept else "") + value._name + "".join(path)
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    text = repr(value)
    return f'"{text[1:-1]}"' if isinstance(value, str) and '"' not in value and "'" not in value else text
