"""Compile a JAX function for an H100 on a machine with no GPU, and see what XLA made of it.

This shows fusion, temporary memory and matrix precision. It runs nothing, so it says nothing
about speed or results. It needs Python 3.12, ptxas and libdevice (CUDA_HOME, or beside the
``nvcc`` on PATH), and a virtual environment of its own. ``setup-h100`` builds one, and its folder
``cuda`` serves as CUDA_HOME.

Import this module before jax:

    from h100_compile import compile_for_h100, describe
    compiled = compile_for_h100(lambda key, x: ..., key, x)
    print(describe(compiled))       # compiled.as_text() is the optimised HLO
"""

import os
import re
import shutil
from pathlib import Path

_nvcc = shutil.which("nvcc")
_cuda = os.environ.get("CUDA_HOME") or (_nvcc and Path(_nvcc).resolve().parents[1])
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["XLA_FLAGS"] = " ".join(
    [
        os.environ.get("XLA_FLAGS", ""),
        "--xla_gpu_autotune_level=0",
        "--xla_gpu_enable_cub_radix_sort=false",
    ]
    + ([f"--xla_gpu_cuda_data_dir={_cuda}"] if _cuda else [])
)

import jax
from jax.experimental import topologies

H100 = """
gpu_device_info {
  name: "NVIDIA H100 80GB HBM3" cuda_compute_capability { major: 9 }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  l2_cache_size: 52428800 device_memory_size: 84942979072 memory_bandwidth: 3352320000000
  driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0"
  dnn_version: "9.10.0" cub_version: "3.1.2"
}
platform_name: "CUDA" dnn_version_info { major: 9 minor: 10 }
device_description_str: "NVIDIA H100 80GB HBM3"
"""


def compile_for_h100(function, *args):
    """``args`` are pytrees of arrays or ShapeDtypeStructs; only shapes and dtypes are used."""
    jax.devices()  # registers the CUDA plugin
    device = topologies.get_topology_desc(
        platform="cuda", target_config=H100, topology="1x1x1"
    ).devices[0]
    sharding = jax.sharding.NamedSharding(
        jax.sharding.Mesh([device], ("x",)), jax.sharding.PartitionSpec()
    )
    shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), args)
    return jax.jit(function).lower(*shapes).compile()


def describe(compiled):
    text = compiled.as_text()
    return {
        "temporary_mib": round(compiled.memory_analysis().temp_size_in_bytes / 2**20, 1),
        "fusions": len(re.findall(r" fusion\(", text)),
        "loops": len(re.findall(r" while\(", text)),
    }
