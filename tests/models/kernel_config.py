"""transformers' KernelConfig refuses the CPU, though our layers run on either device."""

import torch


def pretend_gpu(model, monkeypatch):
    monkeypatch.setattr("transformers.utils.kernel_config.infer_device", lambda _: "cuda")
    monkeypatch.setattr(type(model), "device", torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
