"""Executes PTX, the assembly language that Triton compiles to for NVIDIA GPUs, with NumPy.

A launch has many *programs* (thread blocks). Each has threads, in *warps* of 32, and a small
*shared memory*. All programs see *global memory*, where tensors live. Here a register is an array
with an element for each thread, so the threads of a program take each instruction together.
Programs take turns in a seeded random order.

Warps that go in step would hide races, so each byte of memory remembers who has used it, and when.
Asynchronous work finishes as late as the code allows. `faults.py` lists what stops a launch.

| Files | Job |
| --- | --- |
| `parsing`, `decoding`, `kernel` | From text to a function for each instruction |
| `scheduler`, `program`, `threads` | Whose turn it is, branches and hangs, and registers |
| `global_memory`, `shared_memory`, `clocks` | Bytes, and who may touch them |
| `numbers`, `groups` | Number formats; asynchronous work that has not finished |
| All others | A table of instructions each |

It has never been compared with a GPU. It does not model:

- `ptxas`, which turns PTX into machine code, and may fuse a product with a sum;
- weak ordering: all see a store to global memory at once. A read that nothing orders after it is a
  fault, but caches, proxy fences and races in which the second access writes are not checked there;
- races between the threads of one warp, `wgmma.fence`, and proxy fences other than the one between
  an ordinary store to shared memory and its asynchronous reader;
- the short accumulators of FP8 tensor cores, and the error of `.approx` and `.full` arithmetic;
- overlapping launches, clusters, warps with roles of their own, sm_100's tensor cores, or time.
"""
