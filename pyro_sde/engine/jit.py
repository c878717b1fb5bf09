"""Compile kernels with LLVM, keep them on disk, and run them on threads."""

import contextlib
import ctypes
import functools
import hashlib
import json
import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import torch
from torch import Tensor

from . import machine
from .kernel import Source

# What the thread pool calls: runs the kernel on each of a range of its argument lists.
_ENTRY = """
define void @entry(i64 %begin, i64 %end, ptr %calls) {
start:
  br label %next
next:
  %i = phi i64 [%begin, %start], [%following, %next]
  %place = getelementptr {ptr, ptr, i64, i64}, ptr %calls, i64 %i
  %call = load {ptr, ptr, i64, i64}, ptr %place
  %arguments = extractvalue {ptr, ptr, i64, i64} %call, 0
  %scratch = extractvalue {ptr, ptr, i64, i64} %call, 1
  %first = extractvalue {ptr, ptr, i64, i64} %call, 2
  %stop = extractvalue {ptr, ptr, i64, i64} %call, 3
  call void @kernel(ptr %arguments, ptr %scratch, i64 %first, i64 %stop)
  %following = add i64 %i, 1
  %more = icmp slt i64 %following, %end
  br i1 %more, label %next, label %done
done:
  ret void
}
"""


@functools.cache
def _linker() -> Any:
    return llvm.create_lljit_compiler()


@functools.cache
def _parallel_for() -> Any:
    """From torch's stable C interface. Threads of our own would compete with its spinning ones."""
    function = machine.torch_library().torch_parallel_for
    function.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p] * 2
    return function


@functools.cache
def _compiler_version() -> bytes:
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return hashlib.sha256(sources + f"{torch.__version__} {llvmlite.__version__}".encode()).digest()


class Kernel:
    def __init__(self, name: str, machine_code: bytes, source: Source) -> None:
        self.source = source
        library = llvm.JITLibraryBuilder().add_object_img(machine_code).add_current_process()
        for symbol in source.imports:
            function = getattr(machine.torch_library(), symbol)
            library.import_symbol(symbol, ctypes.cast(function, ctypes.c_void_p).value)
        self._library = library.export_symbol("entry").link(_linker(), f"{name}-{id(self)}")

    def __call__(
        self, arguments: Sequence[int], blocks: int, lanes: int, dtype: torch.dtype
    ) -> Tensor:
        """Run over all blocks, and return the gradient sums, ``[thread, vector, lane]``."""
        threads = min(torch.get_num_threads(), blocks)
        scratch = machine.allocate((threads, self.source.scratch, lanes), dtype)
        start, size = scratch.data_ptr(), scratch.stride(0) * dtype.itemsize
        table = (ctypes.c_int64 * len(arguments))(*arguments)
        # A fixed split, so that sums are taken in the same order on every run.
        calls = (ctypes.c_int64 * 4 * threads)()
        for i, call in enumerate(calls):
            first, stop = blocks * i // threads, blocks * (i + 1) // threads
            call[:] = ctypes.addressof(table), start + i * size, first, stop
        if _parallel_for()(0, threads, 1, self._library["entry"], calls):
            raise RuntimeError("torch could not run the compiled step on its threads.")
        return scratch[:, self.source.scratch - self.source.summed :]


def _compile(text: str, target: machine.Target) -> bytes:
    backend = llvm.Target.from_default_triple().create_target_machine(
        cpu=target.cpu, features=target.features, opt=1, reloc="pic", codemodel="small"
    )
    module = llvm.parse_assembly(text + _ENTRY)
    module.triple, module.data_layout = backend.triple, str(backend.target_data)
    module.verify()
    return backend.emit_object(module)


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "pyro-sde"
    return Path(os.environ.get("PYRO_SDE_CACHE") or default)


def load_or_compile(key: str, write_source: Callable[[], Source]) -> Kernel:
    """The kernel for ``key``. The disk only saves time, so its faults are passed over."""
    target = machine.host()
    name = hashlib.sha256(_compiler_version() + f"{target} {key}".encode()).hexdigest()
    path = cache_folder() / f"{name}.kernel"
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if entry[:32] == hashlib.sha256(entry[32:]).digest():
            description, _, machine_code = entry[32:].partition(b"\n")
            return Kernel(name, machine_code, Source("", *json.loads(description)))
    source = write_source()
    machine_code = _compile(source.text, target)
    entry = json.dumps(source[1:]).encode() + b"\n" + machine_code
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(hashlib.sha256(entry).digest() + entry)
        os.replace(file.name, path)
    return Kernel(name, machine_code, source._replace(text=""))
