"""A simulated GPU, on which the real `device="cuda"` code path runs with a CPU build of PyTorch.

    with SimulatedGPU() as gpu:
        model = build_model(cfg_with_device_cuda)

Values are computed on the CPU, and each storage is tagged with the device that it would be on.
The simulation models:

- placement: mixing devices, or reading device memory from the host, is an error;
- synchronisation, with `torch.cuda.set_sync_debug_mode` and a virtual clock for events;
- CUDA graphs, as tapes of operators on fixed memory, and what a capture forbids;
- the state in which PyTorch 2.10 leaves the stream, allocator and generator after a failed capture;
- the caching allocator, and running out of memory;
- a second device, and kernels that launch on whichever device is current;
- the memory layout that Detectron2's deformable kernels assume, and the anchor generator of
  Detectron2's main, which computes on the host.

It runs no real kernel, and knows nothing of cuDNN's workspaces, races between streams or NCCL.
"""

from .gpu import GB, SimulatedGPU

__all__ = ["GB", "SimulatedGPU"]
