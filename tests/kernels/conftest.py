import pytest
import torch


@pytest.fixture(autouse=True)
def round_like_a_gpu(monkeypatch):
    """Triton's interpreter truncates float32 to bfloat16, where a GPU rounds to the nearest."""
    if torch.cuda.is_available():
        return
    import triton.language as tl
    from triton.runtime import interpreter

    cast = interpreter.InterpreterBuilder.cast_impl

    def rounding_cast(builder, source, target):
        if source.dtype.scalar == tl.float32 and target.scalar == tl.bfloat16:
            bits = torch.tensor(source.data).bfloat16().view(torch.uint16).numpy()
            return interpreter.TensorHandle(bits, target.scalar)
        return cast(builder, source, target)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "cast_impl", rounding_cast)
