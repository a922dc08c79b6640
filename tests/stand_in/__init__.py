"""A stand-in for CUDA's driver, on which real torch, Inductor and Triton run the GPU's host code.

It is no GPU. Kernels are compiled, loaded and launched, but compute nothing: every value reads as
zero and every timing is made up. It shows what was launched, with which bytes, on which device and
stream, how much memory was held, and whether a call broke one of the driver's rules.
"""
