"""The overhead suite: what fusewright costs on the host, at each call and at compile time."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from benchmarks import tables
from benchmarks.contenders import checked_contenders
from benchmarks.first_call import time_cold_and_warm
from benchmarks.options import Options
from benchmarks.suites import Row, Suite
from benchmarks.workloads import Inputs, Workload
from benchmarks.workloads.matmuls import int8_matmul
from benchmarks.workloads.tensors import randn
from fusewright.timing.clocks import summarise, time_on_host

SITES, ROUNDS = 32, 300
ROWS, WIDTH = 16, 256  # so small that the device always waits for the host
INT8_ROWS = 24  # stock cannot run 16 or fewer


def many_sites(options: Options) -> Workload:
    sites = options.repeats(SITES)

    # Without a matmul between them Inductor would fuse the sites together, and launch fewer kernels than there are.
    def stack(x: Tensor, scale: Tensor, shift: Tensor, weight: Tensor) -> Tensor:
        for _ in range(sites):
            x = (torch.nn.functional.layer_norm(x, (WIDTH,)) * (1 + scale) + shift) @ weight
        return x

    def inputs() -> Inputs:
        # In fp32, since rounding in bf16 would grow with the depth and fail the check against eager.
        x, scale, shift, weight = (randn(options, rows, WIDTH, dtype=torch.float32) for rows in (ROWS, 1, 1, WIDTH))
        return x, scale, shift, weight / WIDTH**0.5

    return Workload(f"{sites} sites", stack, inputs)


def many_int8_matmuls(options: Options) -> Workload:
    """With a dynamic length, where a site has a launch for each band of rows, and skips all but one."""
    sites = options.repeats(SITES)
    one = int8_matmul(options, INT8_ROWS, WIDTH, WIDTH)

    # The sites share no operand, or Inductor would scale them all in one kernel.
    def stack(*operands: Inputs) -> list[Tensor]:
        return [one.function(*own) for own in operands]

    def inputs() -> Inputs:
        return tuple(one.inputs() for _ in range(sites))

    return Workload(f"{sites} sites", stack, inputs, first_inputs=inputs)


HOST_TIMES = {"host-time": many_sites, "host-time-int8": many_int8_matmuls}


def measure(case: str, names: Sequence[str], options: Options) -> Row:
    if case == "compile-time":
        return {"contenders": time_cold_and_warm(("stock", "fusewright"), options)}
    workload = HOST_TIMES[case](options)
    contenders, errors = checked_contenders(workload, names, options)
    inputs = workload.inputs()
    with torch.compiler.set_stance("fail_on_recompile"):
        samples = time_on_host({name: [one.bind(inputs)] for name, one in contenders.items()}, options.repeats(ROUNDS))
    results = {name: summarise([time / options.repeats(SITES) for time in times]) for name, times in samples.items()}
    return {"shape": workload.shape, "contenders": results, "errors": errors}


def tabulate(rows: Mapping[str, Row]) -> str:
    return "\n\n".join(
        _host_time_table(case, row["contenders"]) if case in HOST_TIMES else _compile_time_table(row["contenders"])
        for case, row in rows.items()
    )


def _host_time_table(case: str, results: Mapping[str, Row]) -> str:
    return tables.markdown(
        [
            {
                "case": case,
                "contender": name,
                "host µs for a site and a matmul": tables.timing(result),
                "over stock": f"{result['us'] - results['stock']['us']:+.1f}" if "stock" in results else "",
            }
            for name, result in results.items()
        ]
    )


def _compile_time_table(results: Mapping[str, Row]) -> str:
    return tables.markdown(
        [
            {
                "contender": name,
                "cold compile, s": tables.number(result["cold_seconds"]),
                "over stock": tables.ratio(results, name, "stock", key="cold_seconds"),
                "warm, s": tables.number(result["warm_seconds"]),
                "warm cache": "hit" if result["warm_hit"] else "MISS",
            }
            for name, result in results.items()
        ]
    )


SUITE = Suite(
    cases=(*HOST_TIMES, "compile-time"),
    measure=measure,
    tabulate=tabulate,
    default_contenders=("stock", "always"),
    on_host=True,
)
