"""Stand-ins for a GPU, whose tensors claim a device and keep their values on the CPU.

Both kinds refuse operands on mixed devices, have their own random generator, follow their own autocast rules and count
the host's waits. MPS also refuses float64, and the operations for which torch has no kernel there.

`tensors` has the mechanism, `kernels` what each kind of GPU refuses, and `machines` makes torch and Lightning find
one. The meta device can be claimed in any process. CUDA and MPS need the process that `__main__` starts:

    python -m tests.scale.simulated tests/scale/test_devices.py -k "mps and forest"
"""
