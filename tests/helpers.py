from types import SimpleNamespace

import torch

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def record_launches(monkeypatch):
    """A list that gets the name and arguments of each Triton launch."""
    from fp8_fx.kernels import linear

    launches = []
    for name in ("fp8_linear", "fp8_quantize"):
        kernel = getattr(linear, name)

        def run(*args, name=name, real=kernel.run, **kwargs):
            launches.append(SimpleNamespace(name=name, args=args))
            return real(*args, **kwargs)

        monkeypatch.setattr(kernel, "run", run)
    return launches
