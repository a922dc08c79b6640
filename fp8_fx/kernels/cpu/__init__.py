"""The CPU's kernels: C++ that is built on first use, with the compiler that Inductor needs too."""
