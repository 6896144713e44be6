"""From a kernel's Python to machine code for this processor, which the cache keeps."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from llvmlite import binding, ir

from caffe_compat.inference.engine import cache as disk
from caffe_compat.inference.engine.devices import processor_features
from caffe_compat.inference.engine.native.simd import INT, POINTER, Array, Code

# Every kernel takes its arguments as an array of integers, the number of its task, and its thread's scratch memory.
KERNEL = ir.FunctionType(ir.VoidType(), [INT.as_pointer(), INT, POINTER])


@dataclass(frozen=True)
class Target:
    """The instructions that kernels may use."""

    processor: str
    features: tuple[str, ...]

    @classmethod
    def here(cls) -> "Target":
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
    parameters: tuple[str, ...]
    # Owns the machine code.
    library: Any


@cache
def compiled(write: Callable[..., None], target: Target, *variant: object) -> Kernel:
    """`write(code, task, scratch, *variant, **parameters)` writes a kernel.

    Its keyword-only parameters become the kernel's arguments: arrays where annotated `Array`, otherwise integers.
    """
    keywords = {
        name: each for name, each in inspect.signature(write).parameters.items() if each.kind is each.KEYWORD_ONLY
    }
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    # The processor's name only tunes: whatever else it implies is switched off, in case a hypervisor hides it.
    features = ",".join(f"{'+' if name in target.features else '-'}{name}" for name in binding.get_host_cpu_features())
    machine = binding.Target.from_default_triple().create_target_machine(target.processor, features, opt=2, jit=True)
    key = disk.make_key(write.__qualname__, target, variant, binding.llvm_version_info)
    entry = disk.read(key)
    if entry is None:
        function = ir.Function(ir.Module(), KERNEL, "kernel")
        code = Code(function, target.lanes)
        builder, (arguments, task, scratch) = code.builder, function.args
        values = {}
        for index, (name, parameter) in enumerate(keywords.items()):
            number = builder.load(builder.gep(arguments, [INT(index)]))
            values[name] = code.value(builder.inttoptr(number, POINTER) if parameter.annotation is Array else number)
        write(code, code.value(task), code.value(scratch), *variant, **values)
        builder.ret_void()
        module = binding.parse_assembly(str(function.module))
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        entry = disk.Entry({}, {"object": np.frombuffer(machine.emit_object(module), np.uint8)})
        disk.write(key, entry)
    library = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
    library.add_object_file(binding.ObjectFileRef.from_data(entry.arrays["object"].tobytes()))
    library.finalize_object()
    return Kernel(library.get_function_address("kernel"), tuple(keywords), library)
