import torch
scaled_mm = torch._scaled_mm
keep_gpu_busy = torch.cuda._sleep
