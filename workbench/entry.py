"""What every public function does before its own work. It imports torch only if that is loaded already."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

# The options that hold the model, where that is not `model`.
_MODEL = {"train_sae": "source", "load_model": None}


def public(function: Callable[..., Any]) -> Callable[..., Any]:
    """Run under torch's ordinary settings, on a `Model` made from whatever the user gave for one."""
    signature, option = inspect.signature(function), _MODEL.get(function.__name__, "model")

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{function.__name__}(): {error}") from None
        if "torch" not in sys.modules and bound.arguments.get(str(option)) is None:
            return function(*args, **kwargs)
        from workbench.runtime.kernels import ordinary_torch

        with ordinary_torch():
            if option is not None and bound.arguments.get(option) is not None:
                from workbench.models.given import model_for

                bound.arguments[option] = model_for(function, option, bound.arguments)
            return function(*bound.args, **bound.kwargs)

    return call
