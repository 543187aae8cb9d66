"""Runs a module once, and records what it does to the features."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tenon._export.functions import COPIES, QUERIES, RULES
from tenon._export.layers import METHODS
from tenon._export.recording import ExportError, Recording, Sites
from tenon.spconv import SparseConvTensor

# Tracing replaces methods of Tenon's classes for a while.
_ONE_AT_A_TIME = threading.Lock()


def _named_tensors(nest: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(nest, Tensor | SparseConvTensor):
        yield name, nest
    elif isinstance(nest, Mapping):
        for key, item in nest.items():
            yield from _named_tensors(item, f"{name}.{key}".removeprefix("output."))
    elif isinstance(nest, list | tuple):
        for key, item in zip(getattr(nest, "_fields", range(len(nest))), nest, strict=True):
            yield from _named_tensors(item, f"{name}_{key}")


def tensors_in(nest: Any) -> list[Any]:
    """The tensors and sparse tensors in tuples, lists and dicts."""
    return [tensor for _, tensor in _named_tensors(nest, "")]


def _inputs_of(given: list[Any]) -> tuple[Tensor, Tensor]:
    if sparse := next((it for it in given if isinstance(it, SparseConvTensor)), None):
        return sparse.features, sparse.indices
    if len(given) < 2 or any(it.dim() != 2 for it in given[:2]) or len(given[0]) != len(given[1]):
        raise ExportError(
            "the example must hold a SparseConvTensor, or start with features [N, C] and indices [N, 1 + D]"
        )
    return given[0], given[1]


class Tracer(TorchFunctionMode):
    def __init__(self, module: nn.Module, arguments: tuple[Any, ...]) -> None:
        super().__init__()
        self._module, self._arguments, self._given = module, arguments, tensors_in(arguments)
        self.recording = Recording(*_inputs_of(self._given))
        if not self.recording.features.is_floating_point() or len(self.recording.features) == 0:
            raise ExportError("the example's features must be floats, with at least one row")
        self._thread, self._paused = threading.get_ident(), False

    def run(self) -> list[Any]:
        """Returns the outputs. Where the module adds them to a dict, the example's own tensors are none."""
        with _ONE_AT_A_TIME, ExitStack() as undo:
            for owner, name, rule in METHODS:
                undo.callback(setattr, owner, name, vars(owner)[name])
                setattr(owner, name, self._traced(vars(owner)[name], rule))
            for name, module in self._module.named_modules():
                enter = module.register_forward_pre_hook(self._hook(partial(self.recording.path.append, name)))
                leave = module.register_forward_hook(self._hook(self.recording.path.pop))
                undo.enter_context(enter), undo.enter_context(leave)
            with self:
                result = self._module(*self._arguments)
        passed_on = self._given if isinstance(result, Mapping) else []
        outputs = [it for it in _named_tensors(result, "output") if not any(it[1] is given for given in passed_on)]
        if not outputs:
            raise ExportError("the module returns no tensor")
        for name, tensor in outputs:
            self._add_output(name, tensor)
        return [tensor for _, tensor in outputs]

    def _add_output(self, name: str, tensor: Any) -> None:
        recording, sparse = self.recording, isinstance(tensor, SparseConvTensor)
        what = f"the output '{name}'"
        value = recording.sparse(tensor, what) if sparse else recording.value(tensor, what)
        if value.sites is not None and not sparse:
            value = recording.add("tenon.Features", [value], value.sites)
        name = recording.unique(name)
        shape = (tensor.features if sparse else tensor).shape[1:]
        recording.outputs.append((name, value.name, ["batch" if value.sites is None else f"{name}_rows", *shape]))

    def _is_watching(self) -> bool:
        return threading.get_ident() == self._thread and not self._paused

    def _hook(self, action: Callable[[], object]) -> Callable[..., None]:
        def hook(*_: Any) -> None:
            if threading.get_ident() == self._thread:
                action()

        return hook

    @contextmanager
    def _pause(self) -> Iterator[None]:
        self._paused = True
        try:
            yield
        finally:
            self._paused = False

    def _traced(self, method: Callable[..., Any], rule: Callable[..., None]) -> Callable[..., Any]:
        def traced(*arguments: Any, **keywords: Any) -> Any:
            if not self._is_watching():
                return method(*arguments, **keywords)
            with self._pause():
                result = method(*arguments, **keywords)
                rule(self.recording, result, *arguments, **keywords)
            return result

        return traced

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, recording = kwargs or {}, self.recording
        # A property comes as its getter.
        name = getattr(func.__self__ if func.__name__ == "__get__" else func, "__name__", str(func)).strip("_")
        if not self._is_watching() or name in QUERIES:
            return func(*args, **kwargs)
        operands = tensors_in((args, kwargs))
        if not any(recording.find(it) for it in operands):
            return self._follow_indices(name, operands, func(*args, **kwargs))
        if name in COPIES:
            return self._copy(name, args[0], func(*args, **kwargs))
        if name not in RULES or kwargs.pop("out", None) is not None:
            recording.refuse(f"'{name}'")
        if name == "batch_norm":
            # Running it in training would change the module's statistics.
            value = RULES[name](recording, None, *args, **kwargs)
            result = func(*args, **kwargs)
        else:
            result = func(*args, **kwargs)
            value = RULES[name](recording, result, *args, **kwargs)
        recording.bind(result, value)
        return result

    def _copy(self, name: str, source: Tensor, result: Any) -> Any:
        """The source may be a constant, which only takes the features' type or device."""
        value = self.recording.find(source)
        if value is None or not isinstance(result, Tensor):
            return self._follow_indices(name, [source], result)
        if not result.is_floating_point():
            self.recording.refuse(f"'{name}' to {result.dtype}")
        self.recording.bind(result, value)
        return result

    def _follow_indices(self, name: str, operands: list[Any], result: Any) -> Any:
        """Anything may be computed from indices, such as a batch size, but only their copies can be sites again."""
        origins = [origin for it in operands if (origin := self.recording.origin_of(it))]
        if origins:
            copied = self.recording.origin_of(operands[0]) if name in (*COPIES, "int", "long") else None
            where = f"'{name}' in '{self.recording.path[-1] or 'the top module'}'"
            earlier = next((it for it in origins if not isinstance(it, Sites)), where)
            for tensor in tensors_in(operands[0] if name == "setitem" else result):
                self.recording.set_origin(tensor, copied or earlier)
        return result
