"""Chats: lists of messages, plain prompts wrapped as chats, and their tokens under a model's template."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from os.path import commonprefix
from typing import Any, NamedTuple

import jinja2

from workbench.errors import WorkbenchError, check_choice

_SLOT = "{prompt}"
_MARK = "\ue000"  # a character of private use, which no template holds
_REQUEST = "Write a sentence."


class Message(NamedTuple):
    role: str
    content: str


@dataclass(frozen=True)
class Chat:
    """If the last message is the assistant's, it is a prefill: the model goes on within it."""

    messages: tuple[Message, ...]

    @classmethod
    def of(cls, given: Any, place: str) -> "Chat":
        if isinstance(given, Chat):
            return given
        for message in given:
            cells = {key: cell for key, cell in message.items() if cell is not None}
            if set(cells) != set(Message._fields) or not all(isinstance(x, str) for x in cells.values()):
                raise WorkbenchError(
                    f"{place} has the message {str(message)[:80]}. Give each message a 'role' and a "
                    "'content', both as text, and nothing else."
                )
            check_choice(
                f"role in {place}:", cells["role"], ("system", "developer", "user", "assistant", "tool")
            )
        return cls(tuple(Message(message["role"], message["content"]) for message in given))

    @property
    def prefill(self) -> str:
        return self.messages[-1].content if self.messages[-1].role == "assistant" else ""

    def tolist(self) -> list[dict[str, str]]:
        return [message._asdict() for message in self.messages]

    def __str__(self) -> str:
        return " ".join(f"[{role}] {content}" for role, content in self.messages)


def is_chat(value: Any) -> bool:
    if not isinstance(value, list | tuple) or not value:
        return isinstance(value, Chat)
    return all(isinstance(message, Mapping) for message in value) and "role" in value[0]


@dataclass(frozen=True)
class Wrapping:
    """The option `chat=`. The prompt takes the place of `{prompt}` in `user` and in `prefill`."""

    system: str | None = None
    user: str = _SLOT
    prefill: str = ""

    @classmethod
    def of(cls, option: Any, *, sentences: bool = False) -> "Wrapping | None":
        """`sentences` are to be continued and not answered, so by default they are the prefill."""
        if option is None or option is False:
            return None
        given = {} if option is True else option
        if not isinstance(given, Mapping) or not all(isinstance(x, str | None) for x in given.values()):
            raise WorkbenchError(
                f"chat is True, or a dict of texts such as {{'system': 'Be brief.'}}, not {option!r}."
            )
        for key in given:
            check_choice("key of chat", key, ("system", "user", "prefill"))
        given = {key: text for key, text in given.items() if text is not None}
        if sentences and "prefill" not in given and _SLOT not in given.get("user", ""):
            given = {"user": _REQUEST, "prefill": _SLOT} | given
        elif _SLOT in given.get("prefill", ""):
            given = {"user": _REQUEST} | given
        wrapping = cls(**given)
        if _SLOT not in wrapping.user + wrapping.prefill or _SLOT in (wrapping.system or ""):
            raise WorkbenchError(
                "chat has no place for the prompt. Put {prompt} in 'user' or in 'prefill', not in 'system'."
            )
        return wrapping

    @property
    def option(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def repeats(self) -> bool:
        """Whether the prompt stands in the chat more than once."""
        return (self.user + self.prefill).count(_SLOT) > 1

    def require_sentences(self) -> None:
        if self.repeats or not self.prefill.endswith(_SLOT):
            raise WorkbenchError(
                "A whole sentence is scored as the assistant's own words. In chat, end 'prefill' with "
                "{prompt} and leave that out of 'user', or pass chat=True."
            )

    def __call__(self, prompt: str) -> Chat:
        texts = {"user": self.user.replace(_SLOT, prompt), "assistant": self.prefill.replace(_SLOT, prompt)}
        return Chat(tuple(Message(role, x) for role, x in ({"system": self.system} | texts).items() if x))


def render(tokenizer: Any, chat: Chat, place: str = "The prompt") -> str:
    if not getattr(tokenizer, "chat_template", None):
        raise WorkbenchError(
            "This model's tokenizer has no chat template. Use an instruction-tuned model, or plain prompts."
        )
    messages = chat.tolist()
    if messages[-1] == {"role": "assistant", "content": ""}:
        messages.pop()
    ending = "continue_final_message" if chat.prefill else "add_generation_prompt"
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False, **{ending: True})
    except (jinja2.TemplateError, ValueError, IndexError) as error:
        raise WorkbenchError(
            f"{place} does not fit this model's chat template ({str(error)[:200]}). Change its messages."
        ) from error


def content_spans(tokenizer: Any, chat: Chat, text: str) -> list[tuple[int, int]]:
    """Where each message lies in the rendered `text`. It is what changes when that message is replaced."""
    spans = []
    for number, (role, content) in enumerate(chat.messages):
        messages = (*chat.messages[:number], Message(role, _MARK), *chat.messages[number + 1 :])
        other = render(tokenizer, Chat(messages)) if content else text
        start, tail = (len(commonprefix([text[::way], other[::way]])) for way in (1, -1))  # noqa: RUF071
        spans += [(start, len(text) - tail)] if other != text else []
    return spans


def encode_chat(tokenizer: Any, chat: Chat, place: str) -> tuple[list[int], tuple[int, ...]]:
    """The ids that transformers gives a chat, and the positions of those that the template added."""
    text = render(tokenizer, chat, place)
    found = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    spans = content_spans(tokenizer, chat, text)
    template = (
        at
        for at, (start, end) in enumerate(found["offset_mapping"])
        if not any(start < stop and end > first for first, stop in spans)
    )
    return found["input_ids"], tuple(template)
