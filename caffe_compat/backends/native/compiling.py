"""From a kernel's Python to machine code for this processor, which the cache keeps."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Any, get_type_hints

import numpy as np
from llvmlite import binding, ir

from caffe_compat import disk_cache
from caffe_compat.backends.devices import processor_features
from caffe_compat.backends.native.simd import INT, POINTER, Code, Number, Picture, Pixels, Value, field_kinds

# Every kernel takes its job as an array of integers, the number of its task, and its thread's scratch memory.
KERNEL = ir.FunctionType(ir.VoidType(), [INT.as_pointer(), INT, POINTER])


@dataclass(frozen=True)
class Target:
    """The instructions that kernels may use."""

    processor: str
    features: tuple[str, ...]

    @classmethod
    def here(cls) -> Target:
        return cls(binding.get_host_cpu_name(), tuple(sorted(processor_features())))

    @property
    def lanes(self) -> int:
        return 16 if "avx512bw" in self.features else 8

    @property
    def registers(self) -> int:
        return 2 * self.lanes


@dataclass(frozen=True)
class Kernel:
    address: int
    # Owns the machine code.
    library: Any


# Plans hold bare addresses, so none may be replaced, as `functools.cache` does when two threads ask at once.
_kernels: dict[tuple[object, ...], Kernel] = {}


def compiled(write: Callable[..., None], target: Target, *variant: object) -> Kernel:
    """The kernel that `write(code, job, *variant)` writes. The annotation of `job` says what arguments it takes."""
    key = write, target, variant
    return _kernels.get(key) or _kernels.setdefault(key, _loaded(write, target, variant))


def _loaded(write: Callable[..., None], target: Target, variant: tuple[object, ...]) -> Kernel:
    machine = _machine(target)
    key = disk_cache.make_key(write.__module__, write.__name__, target, variant, binding.llvm_version_info)
    entry = disk_cache.read("graphs", key)
    if entry is None:
        module = binding.parse_assembly(_written(write, target, variant))
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        entry = disk_cache.Entry({}, {"object": np.frombuffer(machine.emit_object(module), np.uint8)})
        disk_cache.write("graphs", key, entry)
    library = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
    library.add_object_file(binding.ObjectFileRef.from_data(entry.arrays["object"].tobytes()))
    library.finalize_object()
    return Kernel(library.get_function_address("kernel"), library)


def _machine(target: Target) -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    # The processor's name only tunes: whatever else it implies is switched off, in case a hypervisor hides it.
    features = ",".join(f"{'+' if name in target.features else '-'}{name}" for name in binding.get_host_cpu_features())
    return binding.Target.from_default_triple().create_target_machine(target.processor, features, opt=2, jit=True)


def _written(write: Callable[..., None], target: Target, variant: tuple[object, ...]) -> str:
    function, job_class = ir.Function(ir.Module(), KERNEL, "kernel"), get_type_hints(write)["job"]
    code, places = Code(function, target.lanes), count()

    def argument(kind: object) -> Value | Pixels:
        number = code.builder.load(code.builder.gep(function.args[0], [INT(next(places))]))
        if kind is Number:
            return code.value(number)
        start = code.value(code.builder.inttoptr(number, POINTER))
        return Pixels(start, *(argument(Number) for _ in range(5))) if kind is Picture else start  # type: ignore[arg-type]

    write(code, job_class(*map(argument, field_kinds(job_class))), *variant)
    code.builder.ret_void()
    return str(function.module)
