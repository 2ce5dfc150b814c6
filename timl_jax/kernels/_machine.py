"""LLVM, which is loaded on first use: from assembly text to the addresses of machine code."""

import contextlib
import functools
import hashlib
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path

from timl_jax._files import replacing
from timl_jax.kernels._kernel import Target


class Machine:
    """The compiler for this process's CPU. Its code is never freed, since XLA may hold any of it.

    Attributes:
        folder: where machine code is kept for later processes, if anywhere. Whoever sets it vouches for its files.
    """

    folder: Path | None = None

    def __init__(self) -> None:
        import llvmlite.binding as llvm

        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        llvm.check_jit_execution()
        cpu, features = llvm.get_host_cpu_name(), llvm.get_host_cpu_features()
        triple = llvm.get_process_triple()
        self.identity = f"{triple} {cpu} {features.flatten()} {llvm.llvm_version_info}"
        if features.get("avx512f"):
            self.target = Target(16, 32)
        elif features.get("avx"):
            self.target = Target(8, 16)
        else:
            self.target = Target(4, 16 if triple.startswith("x86") else 32)
        self._llvm, self._names = llvm, itertools.count()
        self._machine = llvm.Target.from_triple(triple).create_target_machine(cpu, features.flatten(), jit=True)
        self._linker = llvm.create_lljit_compiler(suppress_errors=True)
        self._linker._owned = True  # keeps llvmlite from closing it at exit, while XLA's threads may still run

    def load(self, text: str, names: Sequence[str], imports: Mapping[str, int] | None = None) -> list[int]:
        """Compile a module, and give the addresses of some of its functions.

        It raises a `RuntimeError` if the code needs a symbol that neither `imports` nor the process has.
        """
        library = self._llvm.JITLibraryBuilder().add_object_img(self._code(text))
        for name, address in (imports or {}).items():
            library.import_symbol(name, address)
        for name in names:
            library.export_symbol(name)
        linked = library.link(self._linker, f"timl{next(self._names)}")
        addresses = [linked[name] for name in names]
        linked.detach()
        return addresses

    def digest(self, text: str) -> str:
        """Name a module's machine code, which depends on the CPU and on LLVM too."""
        return hashlib.sha256((self.identity + text).encode()).hexdigest()[:32]

    def _code(self, text: str) -> bytes:
        if self.folder is None:
            return self._compile(text)
        with contextlib.suppress(OSError):
            return (self.folder / f"{self.digest(text)}.o").read_bytes()
        code = self._compile(text)
        with contextlib.suppress(OSError), replacing(self.folder / f"{self.digest(text)}.o") as temporary:
            temporary.write_bytes(code)
        return code

    def _compile(self, text: str) -> bytes:
        llvm = self._llvm
        with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
            module.triple, module.data_layout = self._machine.triple, str(self._machine.target_data)
            module.verify()
            # The text is vectorised and unrolled already, so the long pipelines would only cost time.
            passes = llvm.create_new_module_pass_manager()
            passes.add_sroa_pass()
            passes.add_simplify_cfg_pass()
            passes.add_loop_rotate_pass()
            passes.add_instruction_combine_pass()
            passes.add_simplify_cfg_pass()
            passes.run(module, llvm.create_pass_builder(self._machine, llvm.create_pipeline_tuning_options()))
            return bytes(self._machine.emit_object(module))


@functools.cache
def host() -> Machine:
    """Give the process's one compiler."""
    return Machine()
