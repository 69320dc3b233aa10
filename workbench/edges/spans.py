"""Which named part of a template each token of a prompt belongs to."""

import re
from collections.abc import Sequence

from workbench.errors import WorkbenchError
from workbench.models.model import Model
from workbench.models.pairs import EncodedPair

LAST = "last"


def span_labels(model: Model, pair: EncodedPair, templates: Sequence[str]) -> list[str]:
    """A slot's name for its tokens, `after <slot>` up to the next slot, and `start` and `last`."""
    prompt = pair.source.clean
    own = pair.source.extra.get("template")
    templates = templates or ([own] if isinstance(own, str) else [])
    if not templates or not isinstance(prompt, str):
        raise WorkbenchError(
            "Spans need text prompts and a template, such as template='The {subject} {verb} that', "
            "or a column 'template' in the pairs."
        )
    match = next(filter(None, (_pattern(template).fullmatch(prompt) for template in templates)), None)
    if match is None:
        raise WorkbenchError(f"{pair.source.place}: {prompt!r} fits no template. Add one that it fits.")
    greedy = re.fullmatch(match.re.pattern.replace(">.+?)", ">.+)"), prompt, re.DOTALL)
    if greedy is not None and greedy.groups() != match.groups():
        raise WorkbenchError(
            f"{pair.source.place}: {prompt!r} fits its template in two ways, {match.groupdict()} and "
            f"{greedy.groupdict()}. Use a template with fixed words between its slots."
        )
    slots = [(name, *match.span(name)) for name in match.groupdict()]
    offsets = model.tokenizer(prompt, add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"]
    labels = ["start"] * (len(pair.clean) - len(offsets))
    for number, (_, end) in enumerate(offsets, 1):
        begun = [(name, stop) for name, start, stop in slots if start < end]
        if begun and end <= begun[-1][1]:
            labels.append(begun[-1][0])
        else:
            labels.append(LAST if number == len(offsets) else f"after {begun[-1][0]}" if begun else "start")
    return labels


def _pattern(template: str) -> re.Pattern[str]:
    parts = re.split(r"\{([A-Za-z_]\w*)\}", template)
    names = parts[1::2]
    if not names or len(set(names)) < len(names) or len(names) > 12:
        raise WorkbenchError(
            f"The template {template!r} needs 1 to 12 slots such as {{subject}}, each named once."
        )
    return re.compile(
        "".join(f"(?P<{part}>.+?)" if at % 2 else re.escape(part) for at, part in enumerate(parts)), re.DOTALL
    )
