"""Compiles a folder of Triton IR to SPIR-V. It runs under Intel's Triton, so it does not import fusewright."""

import json
import sys
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget

SHARED_BYTES = 64 * 1024
PONTE_VECCHIO = {
    "architecture": 0x30F000700,  # SYCL's number for it
    "sub_group_sizes": [16, 32],
    "has_subgroup_matrix_multiply_accumulate": True,
}


def main(folder: Path) -> None:
    manifest = json.loads((folder / "manifest.json").read_text())
    print(f"{'kernel':<24} {'SPIR-V bytes':>12} {'shared':>6}  matrix instruction")
    for name, options in manifest.items():
        kernel = triton.compile(str(folder / f"{name}.ttir"), GPUTarget("xpu", PONTE_VECCHIO, 32), options)
        spirv, shared = kernel.asm["spv"], kernel.metadata.shared
        (folder / f"{name}.spv").write_bytes(spirv)
        print(f"{name:<24} {len(spirv):>12} {shared:>6}  {'dpas' if '.dpas<' in kernel.asm['ttgir'] else ''}".rstrip())
        if shared > SHARED_BYTES:
            sys.exit(f"{name} asks for more than {SHARED_BYTES} bytes of shared memory")
    print(f"xpu: {len(manifest)} built, in {folder}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
