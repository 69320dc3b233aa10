"""Recipes: pipelines as TOML. Reading one imports nothing that it names, and runs nothing."""

import os
import re
import tomllib
from pathlib import Path
from typing import Any

from workbench.errors import WorkbenchError, suggest
from workbench.pipelines.pipeline import Pipeline
from workbench.pipelines.steps import Ref, map_leaves
from workbench.pipelines.validation import unknown

NAME = "recipe.toml"
VERSION = 1
NONE = "@none"  # TOML has no word for it
MAX_BYTES = 4 * 2**20
MAX_STEPS = 200
MAX_DEPTH = 20
# One @ or $ before a name makes a reference. To mean that very text, write one more.
REFERENCE = re.compile(r"(@+)[A-Za-z]\w*(?:\.[\w -]+)*|(\$+)[A-Za-z]\w*", re.ASCII)
_KEYS: dict[str, tuple[Any, str]] = {
    "version": (int, "a whole number"),
    "title": (str, "text"),
    "about": (str, "text"),
    "report": (list, "a list of step names"),
    "tolerance": (int | float | dict, "a number, or a table of them"),
    "needs": (dict, "a table that says where to get each file"),
    "sweep": (dict, "a table of lists"),
    "steps": (dict, "one table a step, headed [steps.NAME]"),
}


def read_recipe(path: str | os.PathLike[str]) -> Pipeline:
    """The pipeline of a TOML recipe or of a finding's folder, checked whole. Files are relative to it."""
    file = Path(path).expanduser()
    file = file / NAME if file.is_dir() else file
    text = _read(file)
    try:
        pipeline = parse(text)
    except WorkbenchError as error:
        raise WorkbenchError(f"{file}: {error}") from None
    pipeline._folder, pipeline._text = file.resolve().parent, text
    return pipeline


def parse(text: str) -> Pipeline:
    try:
        document = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, ValueError) as error:
        hint = "Put text in straight quotes, and a Windows path in 'single' ones."
        raise WorkbenchError(f"this is not valid TOML: {error}. {hint}") from None
    except RecursionError:
        raise WorkbenchError(f"lists and tables nest at most {MAX_DEPTH} deep.") from None
    _check_plain(document, "", 0)
    if isinstance(version := document.get("version"), int) and version > VERSION:
        raise WorkbenchError(
            f"version: this release reads recipes up to version {VERSION}. Upgrade circuit-workbench."
        )
    for key, value in document.items():
        if key not in _KEYS:
            unknown(key, "key", key, _KEYS)
        if not isinstance(value, _KEYS[key][0]):
            raise WorkbenchError(f"{key}: expected {_KEYS[key][1]}.")
    for key, items in (("report", document.get("report", [])), ("needs", document.get("needs", {}).values())):
        if not all(isinstance(item, str) for item in items):
            raise WorkbenchError(f"{key}: expected {_KEYS[key][1]}.")
    if len(steps := document.get("steps", {})) > MAX_STEPS:
        raise WorkbenchError(f"steps: {len(steps):,} are over the limit of {MAX_STEPS}. Use a sweep.")
    pipeline = Pipeline(**{k: v for k, v in document.items() if k not in ("version", "sweep", "steps")})
    for name, values in document.get("sweep", {}).items():
        pipeline.sweep(name, values)
    for name, table in steps.items():
        _add(pipeline, name, table)
    pipeline._reported()
    return pipeline


def _add(pipeline: Pipeline, name: str, table: Any) -> None:
    key = f"steps.{name}"
    if isinstance(table, dict) and "python" in table:
        raise WorkbenchError(
            f"{key} is {table['python']}, which a recipe cannot hold, since it runs no code of its author's. "
            "The finding's notebook shows what is known of it."
        )
    if not isinstance(table, dict) or not isinstance(table.get("run"), str):
        found = [word for word in table if suggest(word, ["run"])] if isinstance(table, dict) else []
        near = f" Did you mean 'run' for {found[0]!r}?" if found and found != ["run"] else ""
        raise WorkbenchError(f'{key}.run: name what the step runs, as in run = "attribute".{near}')
    if "self" in table:
        unknown(f"{key}.self", "option", "self", ())

    def reference(value: Any) -> Any:
        match = REFERENCE.fullmatch(value) if isinstance(value, str) else None
        if match is None or len(match[1] or match[2]) > 1:
            return value[1:] if match else value
        if value == NONE:
            return None
        return Ref(value[1:], swept=True) if match[2] else pipeline._follow(value[1:])

    options = map_leaves(reference, table)
    function = table["run"].removeprefix("wb.").removeprefix("@")
    del options["run"]
    pipeline.step(name, pipeline._follow(function) if "." in function else function, **options)


def _check_plain(value: Any, key: str, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise WorkbenchError(f"{key[:60]}: lists and tables nest at most {MAX_DEPTH} deep.")
    if isinstance(value, dict):
        for name, item in value.items():
            _check_plain(item, f"{key}.{name}" if key else name, depth + 1)
    elif isinstance(value, list):
        for item in value:
            _check_plain(item, key, depth + 1)
    elif not isinstance(value, bool | int | float | str):
        raise WorkbenchError(f"{key}: no option takes a date or a time. Put it in quotes.")


def _read(file: Path) -> str:
    from workbench.inputs.text import read_text

    if not file.is_file():
        near = suggest(file.name, os.listdir(file.parent)) if file.parent.is_dir() else ""
        raise WorkbenchError(
            f"There is no recipe {file}.{near} Give a TOML file, or a folder that export() or --out wrote."
        )
    if file.stat().st_size > MAX_BYTES:
        raise WorkbenchError(f"{file} is over the limit of {MAX_BYTES >> 20} MB. Keep data in its own files.")
    return read_text(file)[0]
