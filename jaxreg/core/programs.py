"""One source for two ways of running.

A plain call runs the engine in Python, on NumPy arrays. Each function marked `@compiled` is then a program of its own,
which is kept in memory and on disk. Under a transform the same engine is traced whole, and those marks do nothing.
"""

import contextlib
import enum
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.experimental import serialize_executable

from jaxreg.core import progress, store
from jaxreg.core.device import Device, current_device, default_jax_device
from jaxreg.core.linalg import for_cpu_alone
from jaxreg.core.sharding import with_automatic_axes
from jaxreg.core.tree import to_host

# A sweep's dozen programs hold about a thousand memory mappings, and Linux ends a process that passes 65,530.
_PROGRAMS_IN_MEMORY, _WHOLE_CALLS_IN_MEMORY = 200, 30
# On a GPU, timing rival kernels for each product takes most of a first call, and makes no later one faster.
_OPTIONS: dict[str, Any] = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
_JAX_CACHE_HIT = "/jax/compilation_cache/cache_hits"


class Mode(enum.Enum):
    PYTHON = "values are known, and loops run in Python"
    PROGRAM = "tracing one program of a plain call, which is not differentiated"
    TRANSFORM = "tracing code that may be differentiated"


mode = jax.make_user_context(Mode.TRANSFORM)
_first_process = functools.cache(os.getpid)


def in_python() -> bool:
    return mode.value is Mode.PYTHON


def frozen[Tree](tree: Tree) -> Tree:
    """`stop_gradient`, where there can be a gradient to stop."""
    return lax.stop_gradient(tree) if mode.value is Mode.TRANSFORM else tree


def fetched[Tree](tree: Tree) -> Tree:
    """As NumPy arrays in a plain call, so that arithmetic on them compiles nothing."""
    return to_host(tree) if in_python() else tree


def refuse_forked_process() -> None:
    if _first_process() != os.getpid():
        raise RuntimeError(
            "this process was forked from one that had used jaxreg, and JAX would hang in it; start workers with "
            'multiprocessing.get_context("spawn"), or with joblib'
        )


class _Signature(NamedTuple):
    """What a program is specific to. Arrays and floats are its inputs, and any other leaf is compiled in."""

    structure: Any
    constants: tuple[Any, ...]  # one for each leaf; None for an input
    types: tuple[tuple[tuple[int, ...], Any], ...]  # the shape and dtype of each input

    @classmethod
    def of(cls, arguments: Any) -> tuple[_Signature, list[Any]]:
        """The signature of some arguments, and the inputs among their leaves."""
        leaves, structure = jax.tree.flatten(arguments)
        inputs, constants, types = [], [], []
        for leaf in leaves:
            leaf = np.asarray(leaf) if type(leaf) is float else leaf
            if (dtype := getattr(leaf, "dtype", None)) is not None:
                inputs.append(leaf)
                types.append((leaf.shape, dtype))
            constants.append(leaf if dtype is None else None)
        return cls(structure, tuple(constants), tuple(types)), inputs

    def arguments(self, inputs: Sequence[Any]) -> Any:
        remaining = iter(inputs)
        return self.structure.unflatten([next(remaining) if leaf is None else leaf for leaf in self.constants])


class _Options(NamedTuple):
    forwards: bool
    donates: bool


class _Program(NamedTuple):
    executable: Any
    structure: Any  # of the result
    sources: list[int]  # each leaf of the result, as a position among the inputs and then the outputs


def compiled[**Parameters, Result](function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """`function` as one program of a plain call. It takes its arguments by position."""
    return _as_program(function, _Options(forwards=False, donates=False))


def _as_program[**Parameters, Result](
    function: Callable[Parameters, Result], options: _Options
) -> Callable[Parameters, Result]:
    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        if not in_python():
            return function(*arguments)  # type: ignore[call-arg]
        signature, inputs = _Signature.of(arguments)
        program = _program(function, options, signature, current_device(), default_jax_device(), jax.enable_x64.value)
        arrays = inputs + program.executable(*inputs)
        return program.structure.unflatten([arrays[position] for position in program.sources])

    return call  # type: ignore[return-value]


def donating[**Parameters, Result](function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """`compiled`, for a function that may overwrite its last argument, a tree of arrays."""
    return _as_program(function, _Options(forwards=False, donates=True))


def forwarding[**Parameters, Result](function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """`compiled`, for a function whose result holds large inputs, such as X, which are then not copied."""
    return _as_program(function, _Options(forwards=True, donates=False))


@functools.lru_cache(_PROGRAMS_IN_MEMORY)
def _program(
    function: Any, options: _Options, signature: _Signature, device: Device, jax_device: Any, x64: bool
) -> _Program:
    types = [(shape, str(dtype)) for shape, dtype in signature.types]
    entry = store.entry_for((function.__module__, function.__qualname__, signature[:2], types, device), jax_device)
    with contextlib.suppress(Exception):  # JAX does not say how a stored executable can fail to load
        if entry and (stored := store.load(entry)):
            (content, inputs, outputs), calls_lapack, structure, sources = stored
            if calls_lapack:
                _load_lapack()
            executable = serialize_executable.deserialize_and_load(
                content, inputs, outputs, jax_device.client, [jax_device]
            )
            return _Program(executable, structure, sources)
    with progress.compiling(), _jax_events() as events:
        program = _compile(function, options, signature)
    # An executable that came from JAX's own cache is serialised without its machine code, and would fail when run.
    if entry and _JAX_CACHE_HIT not in events:
        # This must come before the first run, after which a program that sorts can no longer be serialised.
        with contextlib.suppress(NotImplementedError, ValueError, jax.errors.JaxRuntimeError):
            executable = serialize_executable.serialize(program.executable)
            store.save(entry, (executable, b"lapack_" in executable[0], program.structure, program.sources))
    return program


@contextlib.contextmanager
def _jax_events() -> Iterator[set[str]]:
    events: set[str] = set()

    def note(event: str, **details: Any) -> None:
        events.add(event)

    jax.monitoring.register_event_listener(note)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_listener(note)


def _compile(function: Any, options: _Options, signature: _Signature) -> _Program:
    layout: list[Any] = []

    def jaxreg(*inputs: Any) -> list[Any]:
        leaves, structure = jax.tree.flatten(function(*signature.arguments(inputs)))
        known = {id(leaf): position for position, leaf in enumerate(inputs)} if options.forwards else {}
        outputs: list[Any] = []
        sources = []
        for leaf in leaves:
            sources.append(known.get(id(leaf), len(inputs) + len(outputs)))
            if id(leaf) not in known:
                outputs.append(leaf)
                if options.forwards:
                    known[id(leaf)] = sources[-1]
        layout.extend((structure, sources))
        return outputs

    count = len(signature.types)
    donated = range(count - signature.structure.children()[-1].num_leaves, count) if options.donates else ()
    shapes = [
        jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(dtype, True)) for shape, dtype in signature.types
    ]
    with mode(Mode.PROGRAM), for_cpu_alone(current_device().is_cpu):
        lowered = jax.jit(jaxreg, donate_argnums=tuple(donated)).lower(*shapes)
    return _Program(lowered.compile(_OPTIONS), *layout)


@functools.cache
def _load_lapack() -> None:
    """JAX finds LAPACK when it first lowers a call to it. A stored program that calls it any sooner crashes."""
    jax.jit(lambda matrix: lax.linalg.lu(matrix)[0]).lower(np.eye(2, dtype=np.float32))


def as_one_program[Result](function: Callable[..., Result], arguments: Any, outermost: bool, mesh: Any) -> Result:
    """`function(*arguments)` under one `jit`: for a call under a transform, or on several devices."""
    signature, inputs = _Signature.of(arguments)
    return _jitted(function, signature, outermost, mesh)(*inputs)


@functools.lru_cache(_WHOLE_CALLS_IN_MEMORY)
def _jitted(function: Any, signature: _Signature, outermost: bool, mesh: Any) -> Any:
    def jaxreg(*inputs: Any) -> Any:
        with mode(Mode.TRANSFORM), for_cpu_alone(outermost and current_device().is_cpu):
            return function(*signature.arguments(inputs))

    traceable = jaxreg if mesh is None else with_automatic_axes(jaxreg, mesh)
    return jax.jit(traceable, compiler_options=_OPTIONS if outermost else None)  # only an outermost jit takes options
