"""The source of a kernel that shows whether the next one waits for it."""

DELAY_CYCLES = 2_000_000  # About a millisecond: far longer than the host takes to launch an op.

LATE_COPY = f"""
extern "C" __global__ void late_copy(unsigned char* to, const unsigned char* from, int bytes) {{
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
  for (long long start = clock64(); clock64() - start < {DELAY_CYCLES};) {{}}
  for (int i = threadIdx.x; i < bytes; i += blockDim.x) to[i] = from[i];
}}
"""
