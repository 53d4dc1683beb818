"""Kernels in HIP C++. They include no header, so hipRTC builds them for AMD and NVRTC for NVIDIA."""
