"""Stand-ins for a GPU, so that the real launchers can compile or interpret their kernels on CPU tensors."""

import contextlib
import importlib
import pkgutil
from unittest import mock

import numpy as np
import torch

import h3q.kernels
from h3q.kernels.backend import Backend


@contextlib.contextmanager
def pretend_backend(capability):
    backend = Backend("pretend", triton=True, hopper=capability == 90, fp8=capability >= 89)
    with contextlib.ExitStack() as stack:
        kernels = [found.name for found in pkgutil.iter_modules(h3q.kernels.__path__, "h3q.kernels.")]
        for module in map(
            importlib.import_module,
            [
                *kernels,
                "h3q.kernels.triton.matmul",
                "h3q.formats.codec",
                "h3q.loading.dit_loader",
            ],
        ):
            if hasattr(module, "backend_for"):
                stack.enter_context(mock.patch.object(module, "backend_for", lambda device: backend))
        yield


@contextlib.contextmanager
def compiling(capability):
    """Compile each launch for a GPU generation instead of running it. Yields the kernels, by hash."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    fake = mock.Mock()
    fake.get_current_device.return_value = capability
    fake.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    kernels, run = {}, JITFunction.run

    def compile_only(self, *args, grid, warmup, **options):
        kernel = run(self, *args, grid=grid, warmup=True, **options)
        kernels[kernel.hash] = kernel

    with (
        pretend_backend(capability),
        mock.patch.object(driver, "_active", fake),
        mock.patch.object(JITFunction, "run", compile_only),
    ):
        yield kernels


@contextlib.contextmanager
def interpreting():
    """Run launches in Triton's interpreter, which needs TRITON_INTERPRET=1 before Triton is imported.

    The interpreter truncates where a GPU rounds, rounds inside an FMA, multiplies BF16 tiles as integers and has no
    libdevice, so those are done for it. It also gets the twins' square root, which on a CPU isn't IEEE's, and
    NumPy's reductions for speed.
    """
    import triton.language as tl
    from triton.language.extra import libdevice
    from triton.runtime.interpreter import InterpreterBuilder, ReduceOps, TensorHandle

    narrow = {"bf16": (torch.bfloat16, torch.uint16), "fp8e4nv": (torch.float8_e4m3fn, torch.uint8)}
    cast, dot = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot

    def convert(self, source, to, rounding=None):
        old, new = str(source.dtype.scalar), str(to.scalar)
        if old not in narrow and new not in narrow:
            return cast(self, source, to)
        data = torch.from_numpy(np.array(source.data))
        data = (data.view(narrow[old][0]) if old in narrow else data).float()
        return TensorHandle(
            (data.to(narrow[new][0]).view(narrow[new][1]) if new in narrow else data).numpy(), to.scalar
        )

    def widening_dot(self, a, b, *rest):
        return dot(self, *(convert(self, x, tl.float32) if x.dtype.is_floating() else x for x in (a, b)), *rest)

    def fma(self, x, y, z):
        return TensorHandle((x.data.astype(np.float64) * y.data + z.data).astype(np.float32), tl.float32)

    def exp(x):
        return tl.tensor(TensorHandle(torch.from_numpy(x.handle.data).exp().numpy(), tl.float32), x.type)

    def sqrt(self, x):
        return TensorHandle(torch.from_numpy(x.data).sqrt().numpy(), tl.float32)

    def reduce(self, inputs):
        combine = {"_maximum": np.maximum, "_xor_combine": np.bitwise_xor}[self.combine_fn.fn.__name__]
        result = combine.reduce(inputs[0].handle.data, self.axis, keepdims=self.keep_dims)
        return [self.to_tensor(result, inputs[0].dtype)]

    with (
        pretend_backend(89),  # Gluon has no interpreter
        mock.patch.multiple(InterpreterBuilder, cast_impl=convert, create_fp_to_fp=convert, create_dot=widening_dot),
        mock.patch.multiple(InterpreterBuilder, create_fma=fma, create_precise_sqrt=sqrt),
        mock.patch.object(ReduceOps, "generic_reduce", reduce),
        mock.patch.object(libdevice, "exp", exp),
        np.errstate(all="ignore"),
    ):
        yield
