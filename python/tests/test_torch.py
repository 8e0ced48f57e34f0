"""PyTorch's tensors, where it is installed."""

import pytest

import anyverbs

torch = pytest.importorskip("torch")

devices = pytest.mark.parametrize("device", ["cpu"] + ["cuda"] * torch.cuda.is_available())


@devices
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float32, torch.bool])
def test_strided_tensor_is_indexed_as_torch_does_it(engine, device, dtype):
    source = torch.randn(5, 6, 7, 3, device=device).relu().to(dtype).permute(3, 0, 1, 2)[:, 1:]
    key = (1, slice(None, None, 2), torch.tensor([4, 0, -1], device=device), slice(2, 4))
    expected = source.float()[key]
    found = torch.zeros(expected.shape, dtype=dtype, device=device)
    expected = expected.cpu()
    with engine.register(found).lease("w") as lease:
        engine.write(engine.register(source)[key], lease.ticket).wait()
    assert torch.equal(found.float().cpu(), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int64])
def test_torch_views_an_allocation(dtype):
    pool = anyverbs.Pool("host", 4096)
    allocation = pool.alloc(torch.Size([2, 3]), dtype)
    tensor = torch.from_dlpack(allocation).copy_(torch.arange(6).reshape(2, 3))
    assert tensor.dtype == dtype
    assert allocation.tobytes() == tensor.view(torch.uint8).numpy().tobytes()
    del allocation, tensor
    assert pool.available == 4096


def test_parameter_is_written_in_place_and_cannot_be_freed_meanwhile(engine):
    weight = torch.nn.Parameter(torch.zeros(4, dtype=torch.bfloat16))
    with engine.register(weight).lease("w") as lease:
        with pytest.raises(RuntimeError, match="not resizable"):
            weight.untyped_storage().resize_(0)
        engine.write(engine.register(torch.ones_like(weight)), lease.ticket).wait()
    assert weight.tolist() == [1] * 4


def test_tensor_without_dense_memory_is_refused(engine):
    for tensor in torch.eye(2).to_sparse(), torch.zeros(2, device="meta"):
        with pytest.raises(anyverbs.InvalidInputError, match="cannot register this torch.Tensor"):
            engine.register(tensor)
