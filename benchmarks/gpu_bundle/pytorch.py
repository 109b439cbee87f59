"""A network in PyTorch's float16, in a CUDA graph."""

from pathlib import Path

import torch

from gpu_bundle.files import Case, arrays, repeated
from gpu_bundle.measures import snr, timed_if_right
from gpu_bundle.networks import NETWORKS

HALF_SNR = 30.0  # dB that float16 must keep of the float32 result


def check(folder: Path, case: Case) -> dict[str, object]:
    if not torch.cuda.is_available():
        return {"result": "not run", "detail": "PyTorch has no GPU"}
    torch.backends.cudnn.benchmark = True
    model = NETWORKS[case.network].model().to("cuda", torch.float16, memory_format=torch.channels_last)
    tensors = [torch.from_numpy(repeated(array, case.batch)) for array in arrays(folder, "inputs").values()]
    tensors = [each.to("cuda", torch.float16 if each.is_floating_point() else None) for each in tensors]
    tensors = [each.contiguous(memory_format=torch.channels_last) if each.ndim == 4 else each for each in tensors]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):  # the first calls choose algorithms, which a graph cannot hold
        for _ in range(3):
            model(*tensors)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = model(*tensors)

    def replay() -> torch.Tensor:
        graph.replay()
        torch.cuda.synchronize()
        return result

    expected = repeated(arrays(folder, "expected")["float"], case.batch)
    verdict = timed_if_right(replay, lambda: snr(replay().cpu().numpy(), expected), HALF_SNR)
    return verdict | {"device": f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}"}
