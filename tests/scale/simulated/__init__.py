"""Stand-ins for a GPU, whose tensors claim a device and keep their values on the CPU.

`tensors` has the mechanism, `kernels` what each kind of GPU refuses, and `machines` makes torch and Lightning find
one. The meta device can be claimed in any process. CUDA and MPS need the process that `__main__` starts:

    python -m tests.scale.simulated tests/scale/test_devices.py -k "mps and forest"
"""
