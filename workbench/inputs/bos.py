"""Whether text starts with the tokenizer's BOS."""

import re
from typing import Any

_TURN = re.compile(r"im_(start|end)|_of_turn|_header_id|eot_id|user|assistant|system", re.IGNORECASE)


def wants_bos(tokenizer: Any, bos: bool | None) -> bool:
    """The user's choice or, for None, yes unless what the tokenizer calls BOS marks a chat's turns."""
    if bos is not None:
        return bos
    token, template = getattr(tokenizer, "bos_token", None), getattr(tokenizer, "chat_template", None)
    if token is None or _TURN.search(token):
        return token is None
    # A template writes a true BOS as {{ bos_token }}, and spells out the markers of its turns.
    if token == tokenizer.eos_token or token not in str(template):
        return True
    return tokenizer.encode("a")[0] == tokenizer.bos_token_id


def opening(tokenizer: Any) -> list[int]:
    """What can stand before a text that has no BOS: the end of a document, or else a line break."""
    for token in (tokenizer.eos_token, "<|endoftext|>"):
        if token in tokenizer.get_added_vocab() and not _TURN.search(token):
            return [tokenizer.convert_tokens_to_ids(token)]
    return tokenizer.encode("\n", add_special_tokens=False)
