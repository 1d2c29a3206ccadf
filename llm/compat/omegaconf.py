"""Patches that apply while OmegaConf resolves a config. It has no public way to bound or to vet an interpolation."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from omegaconf.base import Container

_LOCK = threading.RLock()


@contextlib.contextmanager
def watching_interpolations(
    on_interpolation: Callable[[Callable[[], Any]], Any], on_resolver: Callable[[str, tuple[Any, ...]], None]
) -> Iterator[None]:
    """Report this thread's interpolations, the nested ones too.

    `on_interpolation` gets a function that evaluates one value, and returns its result. `on_resolver` gets the name and
    the arguments of a resolver, such as `oc.env`, before it is called.
    """
    thread = threading.get_ident()
    container_class: Any = Container
    with _LOCK:
        owner = next(kind for kind in container_class.__mro__ if "resolve_parse_tree" in vars(kind))
        resolve = owner.resolve_parse_tree
        call_resolver = owner._evaluate_custom_resolver

        def watched_resolve(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != thread:
                return resolve(*args, **kwargs)
            return on_interpolation(lambda: resolve(*args, **kwargs))

        def watched_call_resolver(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() == thread:
                on_resolver(kwargs["inter_type"], kwargs["inter_args"])
            return call_resolver(*args, **kwargs)

        owner.resolve_parse_tree = watched_resolve
        owner._evaluate_custom_resolver = watched_call_resolver
        try:
            yield
        finally:
            owner.resolve_parse_tree = resolve
            owner._evaluate_custom_resolver = call_resolver
